"""EAGLE heads (Li et al. 2024, 2025): versions 1 and 2, and both layouts of version 3.

A head is an ordinary spec whose input stage takes the target's hidden states. Tensors go by their
names in the `speculators` layout, whichever they were stored in.
"""

from dataclasses import replace

from draftline.checkpoint.config import Config
from draftline.checkpoint.protocol import Checkpoint
from draftline.errors import ModelError
from draftline.models.heads.spec import (
    DecoderHead,
    FeatureFusion,
    HeadSpec,
    attention_of,
    linear,
    norm_like,
    read_decoder,
    with_attention,
)
from draftline.models.heads.target import FINAL, TargetShape, check_fit, check_layers
from draftline.models.spec import (
    ConcatenatedInput,
    Layer,
    Linear,
    ModelSpec,
    ProjectedInput,
    Weight,
)


class Eagle(DecoderHead):
    """Any head that joins a token with the state before it, and then feeds on its own states."""


def read_eagle(checkpoint: Checkpoint, target: TargetShape) -> Eagle | None:
    config = checkpoint.config
    if (kind := config.get("speculators_model_type")) not in (None, "eagle3"):
        raise ModelError(
            f"{checkpoint.name} is a head of the kind {kind}, which is not read; "
            "use an EAGLE, DFlash, DSpark or Medusa head"
        )
    third = kind or config.get("draft_vocab_size") or "Eagle3" in str(config.get("architectures"))
    if not third and config.get("num_hidden_layers") != 1:
        return None
    tensors = checkpoint.head_tensors()
    if not third and "fc.weight" not in tensors:
        return None
    third = third or "midlayer.hidden_norm.weight" in tensors
    spec = (
        eagle3_spec(config, _feature_layers(config, target.layers))
        if third
        else _eagle1_spec(config)
    )
    check_fit(checkpoint.name, target, spec.target_size, spec.vocab_size)
    if third:
        check_layers(checkpoint.name, target, spec.target_layers)
    tensors.rename(r"^midlayer\.", "layers.0.")
    return Eagle.bind(spec, tensors)


def usual_layers(target_layers: int) -> tuple[int, int, int]:
    """The inputs of a low, a middle and a high layer."""
    return min(2, target_layers - 1), target_layers // 2, max(target_layers - 3, 0)


def _feature_layers(config: Config, target_layers: int) -> tuple[int, ...]:
    """The target's layers whose inputs are fused. SpecForge's `eagle_config` names outputs."""
    key = "eagle_aux_hidden_state_layer_ids"
    for section, offset in ((config, 0), (config.section("eagle_config"), 1)):
        if (layers := section.get(key)) is None:
            continue
        if not isinstance(layers, list) or {type(layer) for layer in layers} != {int}:
            raise config.invalid(key, "a list of layers")
        # From the end, -1 is the last layer's output either way.
        return tuple(layer + offset if layer >= 0 else layer for layer in layers)
    return tuple(usual_layers(target_layers))


def eagle3_spec(config: Config, layers: tuple[int, ...]) -> HeadSpec:
    """`layers` are the target's whose inputs it fuses."""
    inner = config.section("transformer_layer_config").values
    decoder = _decoder(Config(config.model, {"model_type": "qwen3", **inner}) if inner else config)
    if config.flag("norm_before_fc") and config.flag("fc_norm"):
        raise config.invalid("fc_norm", "false where norm_before_fc is true")

    (first, *rest), hidden = decoder.layers, decoder.hidden_size
    target_size, qkv = config.count("target_hidden_size", hidden), attention_of(first).qkv
    norm, joined = first.mixer.norm, len(layers) * target_size
    assert norm
    wider = tuple(Weight(weight.name, (weight.shape[0], 2 * hidden)) for weight in qkv.weights)
    first = with_attention(_without_norm(first), qkv=replace(qkv, weights=wider))
    outputs = config.count("draft_vocab_size", decoder.output.shape[0])
    return HeadSpec(
        decoder=replace(
            decoder,
            input=ConcatenatedInput(
                embedding=decoder.input.embedding,
                embedding_norm=norm,
                hidden_norm=norm_like(norm, "layers.0.hidden_norm", hidden),
                norm_before_residual=config.flag("norm_before_residual"),
            ),
            layers=(first, *rest),
            output=Weight(decoder.output.name, (outputs, hidden)),
        ),
        target_layers=layers,
        target_size=target_size,
        fusion=FeatureFusion(
            linear("fc", hidden, joined),
            norm_like(norm, "input_norm", joined) if config.flag("norm_before_fc") else None,
            tuple(
                norm_like(norm, f"fc_norm.{index}", target_size)
                for index in range(len(layers) if config.flag("fc_norm") else 0)
            ),
        ),
        normed_state=config.flag("norm_output"),
    )


def _eagle1_spec(config: Config) -> HeadSpec:
    """It has no norm before its first attention, nor before the output matrix."""
    decoder = _decoder(config)
    hidden, layers = decoder.hidden_size, [_without_norm(decoder.layers[0]), *decoder.layers[1:]]
    if config.flag("qkv_bias"):
        layers = [with_attention(layer, qkv=_biased(attention_of(layer).qkv)) for layer in layers]
    projection = linear("fc", hidden, 2 * hidden)
    stage = ProjectedInput(
        embedding=decoder.input.embedding,
        projection=_biased(projection) if config.flag("bias", True) else projection,
    )
    decoder = replace(decoder, input=stage, layers=tuple(layers), final_norm=None)
    return HeadSpec(decoder=decoder, target_layers=(FINAL,), target_size=hidden)


def _decoder(config: Config) -> ModelSpec:
    """Its layers are Llama's or Qwen3's, whatever the target's are. It sees no further back than
    its own context, so a longer text is no obstacle."""
    slides = "sliding_attention" in config.get("layer_types", [])
    family = "qwen3" if config.get("model_type") == "qwen3" else "mistral" if slides else "llama"
    values = {"model_type": family, "architectures": None, "use_sliding_window": slides}
    decoder = read_decoder(config.updated(values))
    layers = (
        with_attention(layer, window=attention_of(layer).window or decoder.context_length)
        for layer in decoder.layers
    )
    return replace(decoder, layers=tuple(layers))


def _without_norm(layer: Layer) -> Layer:
    return replace(layer, mixer=replace(layer.mixer, norm=None))


def _biased(plain: Linear) -> Linear:
    biases = (
        Weight(weight.name.removesuffix("weight") + "bias", weight.shape[:1])
        for weight in plain.weights
    )
    return replace(plain, biases=tuple(biases))
