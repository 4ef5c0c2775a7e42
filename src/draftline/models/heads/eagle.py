"""EAGLE heads (Li et al. 2024, 2025): versions 1 and 2, and both layouts of version 3.

A head is an ordinary spec whose input stage takes the target's hidden states. Tensors go by their
names in the `speculators` layout, whichever they were stored in.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from draftline.checkpoint.config import Config
from draftline.checkpoint.protocol import Checkpoint
from draftline.checkpoint.tensors import Tensor, Tensors
from draftline.errors import ModelError, UnsupportedError
from draftline.models.heads.target import FINAL, TargetShape, check_fit, misfit
from draftline.models.registry import read_spec
from draftline.models.spec import (
    Attention,
    ConcatenatedInput,
    Layer,
    Linear,
    ModelSpec,
    Norm,
    ProjectedInput,
    Weight,
    parts_of,
)


@dataclass(frozen=True)
class FeatureFusion:
    """EAGLE-3's first input, from several of the target's hidden states joined end to end."""

    projection: Weight
    joint_norm: Norm | None
    layer_norms: tuple[Norm, ...]  # one for each state, or none


@dataclass(frozen=True, kw_only=True)
class EagleSpec:
    decoder: ModelSpec
    target_layers: tuple[int, ...]
    target_size: int
    fusion: FeatureFusion | None = None
    """Without it, the first input is the target's one state as it is."""
    output_norm: Norm | None = None
    """On the state that a step hands to the next."""

    def own_weights(self) -> list[Weight]:
        """All but the embedding and the output matrix, which may be the target's."""
        tables = self.decoder.input.embedding, self.decoder.output
        return [weight for weight in dict.fromkeys(parts_of(self, Weight)) if weight not in tables]


@dataclass(frozen=True)
class Eagle:
    spec: EagleSpec
    tensors: dict[str, Tensor]
    """Where it has no embedding or output matrix, it uses the target's."""
    vocabulary: NDArray[np.int64] | None
    """The target's id for each of its logits, if they are not the same."""


def read_eagle(checkpoint: Checkpoint, target: TargetShape) -> Eagle | None:
    config = checkpoint.config
    if (kind := config.get("speculators_model_type")) not in (None, "eagle3"):
        raise ModelError(
            f"{checkpoint.name} is a head of the kind {kind}, which is not read; "
            "use an EAGLE or Medusa head"
        )
    third = kind or config.get("draft_vocab_size") or "Eagle3" in str(config.get("architectures"))
    if not third and config.get("num_hidden_layers") != 1:
        return None
    tensors = checkpoint.head_tensors()
    if not third and "fc.weight" not in tensors:
        return None
    third = third or "midlayer.hidden_norm.weight" in tensors
    spec = eagle3_spec(config, target.layers) if third else _eagle1_spec(config)
    check_fit(checkpoint.name, target, spec.target_size, spec.decoder.input.embedding.shape[0])
    if third and not all(0 <= layer <= target.layers for layer in spec.target_layers):
        layers = ", ".join(map(str, spec.target_layers))
        raise misfit(
            checkpoint.name, f"it reads layers {layers} and the target has {target.layers}"
        )
    return _bind(spec, tensors)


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


def eagle3_spec(config: Config, target_layers: int) -> EagleSpec:
    inner = config.section("transformer_layer_config").values
    decoder = _decoder(Config(config.model, {"model_type": "qwen3", **inner}) if inner else config)
    layers = _feature_layers(config, target_layers)
    if config.flag("norm_before_fc") and config.flag("fc_norm"):
        raise config.invalid("fc_norm", "false where norm_before_fc is true")

    (first, *rest), hidden = decoder.layers, decoder.hidden_size
    target_size, qkv = config.count("target_hidden_size", hidden), attention_of(first).qkv
    embedding_norm, joined = first.mixer.norm, len(layers) * target_size
    assert embedding_norm

    def norm(name: str, size: int) -> Norm:
        return replace(embedding_norm, weight=Weight(f"{name}.weight", (size,)))

    wider = tuple(Weight(weight.name, (weight.shape[0], 2 * hidden)) for weight in qkv.weights)
    first = _with_attention(_without_norm(first), qkv=replace(qkv, weights=wider))
    outputs = config.count("draft_vocab_size", decoder.output.shape[0])
    return EagleSpec(
        decoder=replace(
            decoder,
            input=ConcatenatedInput(
                embedding=decoder.input.embedding,
                embedding_norm=embedding_norm,
                hidden_norm=norm("layers.0.hidden_norm", hidden),
                norm_before_residual=config.flag("norm_before_residual"),
            ),
            layers=(first, *rest),
            output=Weight(decoder.output.name, (outputs, hidden)),
        ),
        target_layers=layers,
        target_size=target_size,
        fusion=FeatureFusion(
            Weight("fc.weight", (hidden, joined)),
            norm("input_norm", joined) if config.flag("norm_before_fc") else None,
            tuple(
                norm(f"fc_norm.{index}", target_size)
                for index in range(len(layers) if config.flag("fc_norm") else 0)
            ),
        ),
        output_norm=decoder.final_norm if config.flag("norm_output") else None,
    )


def attention_of(layer: Layer) -> Attention:
    assert isinstance(layer.mixer.sublayer, Attention)
    return layer.mixer.sublayer


def _eagle1_spec(config: Config) -> EagleSpec:
    """It has no norm before its first attention, nor before the output matrix."""
    decoder = _decoder(config)
    hidden, layers = decoder.hidden_size, [_without_norm(decoder.layers[0]), *decoder.layers[1:]]
    if config.flag("qkv_bias"):
        layers = [_with_attention(layer, qkv=_biased(attention_of(layer).qkv)) for layer in layers]
    projection = Linear((Weight("fc.weight", (hidden, 2 * hidden)),))
    stage = ProjectedInput(
        embedding=decoder.input.embedding,
        projection=_biased(projection) if config.flag("bias", True) else projection,
    )
    decoder = replace(decoder, input=stage, layers=tuple(layers), final_norm=None)
    return EagleSpec(decoder=decoder, target_layers=(FINAL,), target_size=hidden)


def _decoder(config: Config) -> ModelSpec:
    """Its layers are Llama's or Qwen3's, whatever the target's are. It sees no further back than
    its own context, so a longer text is no obstacle."""
    slides = "sliding_attention" in config.get("layer_types", [])
    family = "qwen3" if config.get("model_type") == "qwen3" else "mistral" if slides else "llama"
    values = {"model_type": family, "architectures": None, "use_sliding_window": slides}
    try:
        decoder = read_spec(config.updated(values), prefix="")
    except UnsupportedError as error:
        raise ModelError(f"{error.cause}, or for any head; use another head") from error
    layers = (
        _with_attention(layer, window=attention_of(layer).window or decoder.context_length)
        for layer in decoder.layers
    )
    return replace(decoder, layers=tuple(layers))


def _with_attention(layer: Layer, *, qkv: Linear | None = None, window: int = 0) -> Layer:
    attention = attention_of(layer)
    attention = replace(attention, qkv=qkv or attention.qkv, window=window or attention.window)
    return replace(layer, mixer=replace(layer.mixer, sublayer=attention))


def _without_norm(layer: Layer) -> Layer:
    return replace(layer, mixer=replace(layer.mixer, norm=None))


def _biased(linear: Linear) -> Linear:
    biases = (
        Weight(weight.name.removesuffix("weight") + "bias", weight.shape[:1])
        for weight in linear.weights
    )
    return replace(linear, biases=tuple(biases))


def _bind(spec: EagleSpec, tensors: Tensors) -> Eagle:
    tensors.rename(r"^midlayer\.", "layers.0.")
    embedding, output = spec.decoder.input.embedding, spec.decoder.output
    reduced, resized = output.shape != embedding.shape, output.shape[1] != spec.target_size
    weights = spec.own_weights()
    if embedding.name in tensors or resized:
        weights.append(embedding)
    if spec.fusion and (output.name in tensors or reduced or resized):
        weights.append(output)
    bound = {weight.name: tensors.take(weight.name, *weight.shape) for weight in weights}
    vocabulary = None
    if reduced or "d2t" in tensors:
        offsets = tensors.take_integers("d2t", output.shape[0])
        ids = np.arange(len(offsets)) + offsets
        vocabulary = tensors.checked_ids("d2t", ids, embedding.shape[0])
    tensors.check_all_taken(harmless=r"t2d$|.*rotary_emb|verifier_")
    return Eagle(spec, bound, vocabulary)
