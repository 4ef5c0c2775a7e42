"""Gemma 4's assistant: a narrow Gemma 4 whose layers attend to the target's keys and values."""

from dataclasses import replace

from draftline.checkpoint.config import Config
from draftline.checkpoint.protocol import Checkpoint
from draftline.checkpoint.tensors import Reordered
from draftline.models.heads.spec import (
    Clusters,
    DecoderHead,
    HeadSpec,
    attention_of,
    linear,
    read_decoder,
    with_attention,
)
from draftline.models.heads.target import FINAL, TargetShape, check_fit, misfit
from draftline.models.registry import text_config
from draftline.models.spec import Layer, Linear, ProjectedInput, Weight

MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")

_ORDER, _TIED_TABLE = "masked_embedding.token_ordering", "model.embed_tokens.weight"


class Assistant(DecoderHead):
    pass


def read_assistant(checkpoint: Checkpoint, target: TargetShape) -> Assistant | None:
    config = checkpoint.config
    if config.get("model_type") not in MODEL_TYPES:
        return None
    spec, tensors = _spec(config, target), checkpoint.head_tensors()
    output = spec.decoder.output
    if _TIED_TABLE in tensors:
        tensors.left.setdefault(output.name, tensors.left.pop(_TIED_TABLE))
    table, order = tensors.take(output.name, *output.shape), None
    if spec.clusters:
        order = tensors.checked_ids(
            _ORDER, tensors.take_integers(_ORDER, spec.vocab_size), spec.vocab_size
        )
        table = Reordered(table.dtype, table.shape, table, order)
    tensors.left[output.name] = table
    return replace(Assistant.bind(spec, tensors), vocabulary=order)


def _spec(config: Config, target: TargetShape) -> HeadSpec:
    own = config.section("text_config").updated({"model_type": "gemma4_text"})
    size, vocab_size = config.count("backbone_hidden_size", 1536), own.count("vocab_size", 262_144)
    if not str(text_config(target.config).get("model_type")).startswith("gemma4"):
        raise misfit(config.model, "it is for Gemma 4")
    check_fit(config.model, target, size, vocab_size)
    decoder = read_decoder(
        own,
        "model.",
        vocab_size=vocab_size,
        num_kv_shared_layers=0,
        final_logit_softcapping=None,
    )
    # The last layer of each type that has keys and values of its own.
    theirs = enumerate(map(attention_of, read_decoder(text_config(target.config)).layers))
    sources = {bool(mixer.window): (at, mixer) for at, mixer in theirs if mixer.kv_layer is None}

    def reading_the_target(layer: Layer) -> Layer:
        mixer = attention_of(layer)
        index, source = sources.get(bool(mixer.window), (0, None))
        if not source or (source.kv_heads, source.head_dim) != (mixer.kv_heads, mixer.head_dim):
            raise misfit(config.model, "its attention heads are not those of the target's cache")
        return with_attention(
            layer,
            qkv=Linear(mixer.qkv.weights[:1], mixer.qkv.biases[:1]),
            key_norm=None,
            kv_layer=index,
            # Its mask includes both ends, and the target keeps no more than its own window.
            window=mixer.window and min(mixer.window, source.window) + 1,
        )

    hidden, clusters = decoder.hidden_size, None
    if config.flag("use_ordered_embeddings"):
        count = config.count("num_centroids", 2048)
        top_k = config.count("centroid_intermediate_top_k", 32)
        if vocab_size % count or top_k > count:
            expected = "a divisor of vocab_size, and at least centroid_intermediate_top_k"
            raise config.invalid("num_centroids", expected)
        clusters = Clusters(linear("masked_embedding.centroids", count, hidden), top_k)
    stage = ProjectedInput(
        embedding=Weight("target.embed_tokens.weight", (vocab_size, size)),
        scale=size**0.5,
        projection=linear("pre_projection", hidden, 2 * size),
    )
    layers = tuple(map(reading_the_target, decoder.layers))
    return HeadSpec(
        decoder=replace(decoder, input=stage, layers=layers),
        target_layers=(FINAL,),
        target_size=size,
        normed_state=True,
        state_projection=linear("post_projection", size, hidden),
        clusters=clusters,
        reads_target_cache=True,
    )
