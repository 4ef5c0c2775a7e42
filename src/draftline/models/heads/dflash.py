"""DFlash block drafters (Chen et al. 2026), and DSpark and DFlash 2, which add to their network.

They come in the layouts of their authors, of `speculators` and of transformers. Tensors go by
their names in the first.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

from draftline.checkpoint.config import Config
from draftline.checkpoint.protocol import Checkpoint
from draftline.checkpoint.tensors import Deinterleaved, Tensor, Tensors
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
from draftline.models.heads.target import TargetShape, check_fit, check_layers
from draftline.models.spec import Block, ContextInput, Convolved, Layer, Weight

_MAX_BLOCK = 256
_IN_TRANSFORMERS = "muse_glimmer_assistant"
_SPECULATORS = "transformer_layer_config"
_MARKOV, _SELECTOR = "markov_head.markov_w1.weight", "candidate_selector.predecessor_codebook"


@dataclass(frozen=True, kw_only=True)
class DFlash(DecoderHead):
    block_size: int
    """The newest token and the masks after it."""
    mask_token: int
    first_guess: int
    """Where in the block the logits for the very next token are."""


Affine = tuple[Tensor, Tensor]
"""A matrix and its bias."""


@dataclass(frozen=True, kw_only=True)
class DSpark(DFlash):
    """A position's logits gain `bias_matrix` times the token before's row of `token_codes`."""

    token_codes: Tensor  # [vocabulary, rank]
    bias_matrix: Tensor  # [outputs, rank]
    gate: Affine | None
    """From [state, code] to a sigmoid gate on the code."""
    recurrence: Affine | None
    """From [memory, code, state] to a gate on the memory, its new value, and the code to use."""
    confidence: Affine | None
    """From the state, or [state, code], to the log odds that the position's draft is accepted."""


@dataclass(frozen=True, kw_only=True)
class DFlash2(DFlash):
    """It scores a position's `top_k` tokens again: each gains its row of `successors`, times the
    token before's row of `predecessors`, times the position's projected state."""

    predecessors: Tensor  # [vocabulary, rank]
    successors: Tensor
    top_k: int


def read_dflash(checkpoint: Checkpoint, target: TargetShape) -> DFlash | None:
    config = checkpoint.config
    marks = str([config.get("architectures"), config.get("speculators_model_type")]).lower()
    is_in_transformers = config.get("model_type") == _IN_TRANSFORMERS
    if not (re.search("dflash|dspark", marks) or "dflash_config" in config or is_in_transformers):
        return None
    config = config.updated(config.section("dflash_config").values)
    if is_in_transformers:
        config = config.updated({"vocab_size": target.vocab_size, "is_causal": False})
        config = config.updated({"sliding_window": config.count("sliding_window") + 1})
    if config.get("attention_value_scale", 1) != 1:
        raise ModelError(f"{config.unsupported('attention_value_scale').cause}; use another draft")
    spec = _spec(config, target.layers)
    check_fit(checkpoint.name, target, spec.target_size, spec.vocab_size)
    check_layers(checkpoint.name, target, spec.target_layers)
    block = _block(config, spec, "dspark" in marks)
    tensors = checkpoint.head_tensors()
    tensors.rename(r"^(encoder|model)\.|(?<=_codebook)\.weight", "")
    tensors.rename(r"^output_norm_enc\.", "hidden_norm.")
    if not config.flag("rope_is_neox_style", True):
        _deinterleave(tensors, attention_of(spec.decoder.layers[0]).head_dim)
    if _MARKOV in tensors:
        parts = _dspark_parts(config, spec, tensors)
        return DSpark.bind(replace(spec, normed_state=True), tensors, **block, **parts)
    if _SELECTOR in tensors:
        return _dflash2(config, spec, tensors, block)
    for kind in ("weight", "bias"):  # without the codes, the planner's own estimate serves
        tensors.left.pop(f"confidence_head.proj.{kind}", None)
    return DFlash.bind(spec, tensors, **block)


def _block(config: Config, spec: HeadSpec, is_dspark: bool) -> dict[str, int]:
    size = config.count("block_size", 16, lowest=2)
    if size > _MAX_BLOCK:
        raise config.invalid("block_size", f"at most {_MAX_BLOCK}")
    if (mask := config.count("mask_token_id", lowest=0)) >= spec.vocab_size:
        raise config.invalid("mask_token_id", "within the vocabulary")
    # `speculators` has written this key ever since it could train that way.
    from_anchor = config.flag("sample_from_anchor", is_dspark and _SPECULATORS not in config)
    return {"block_size": size, "mask_token": mask, "first_guess": 0 if from_anchor else 1}


def _deinterleave(tensors: Tensors, head_dim: int) -> None:
    for name, tensor in tensors.left.items():
        if re.search(r"self_attn\.[qk]_(proj|norm)", name) and tensor.shape[0] % head_dim == 0:
            tensors.left[name] = Deinterleaved(tensor.dtype, tensor.shape, tensor, head_dim)


def _dspark_parts(config: Config, spec: HeadSpec, tensors: Tensors) -> dict[str, Any]:
    rank, (outputs, hidden) = config.count("markov_rank", 256), spec.decoder.output.shape
    kind, confidence = config.get("markov_head_type", "vanilla"), "confidence_head.proj"
    if kind not in ("vanilla", "gated", "rnn"):
        raise config.invalid("markov_head_type", "vanilla, gated or rnn")

    def affine(name: str, rows: int, inputs: int) -> Affine:
        return tensors.take(f"{name}.weight", rows, inputs), tensors.take(f"{name}.bias", rows)

    parts: dict[str, Any] = dict.fromkeys(("gate", "recurrence", "confidence"))
    if kind == "gated":
        parts["gate"] = affine("markov_head.gate_proj", rank, hidden + rank)
    if kind == "rnn":
        parts["recurrence"] = affine("markov_head.joint_proj", 3 * rank, hidden + 2 * rank)
    if stored := tensors.left.get(f"{confidence}.weight"):
        parts["confidence"] = affine(confidence, 1, hidden + rank * (stored.shape[-1] != hidden))
    return parts | {
        "token_codes": tensors.take(_MARKOV, spec.vocab_size, rank),
        "bias_matrix": tensors.take("markov_head.markov_w2.weight", outputs, rank),
    }


def _dflash2(config: Config, spec: HeadSpec, tensors: Tensors, block: dict[str, int]) -> DFlash2:
    hidden, rank = spec.decoder.hidden_size, config.count("selector_rank", 256)
    taps, group = config.count("conv_kernel_size", 2), config.count("conv_group_size", 16)
    if hidden % group:
        raise config.invalid("conv_group_size", f"a divisor of the hidden size, {hidden}")

    def convolved(plain: Block, name: str) -> Block:
        projection = linear(f"{name}.kernel_projection", 2 * taps * hidden // group, hidden)
        base = Weight(f"{name}.base_kernel", (2, taps, hidden))
        return replace(plain, sublayer=Convolved(plain.sublayer, projection, base))

    layers = (
        replace(
            layer,
            mixer=convolved(layer.mixer, f"layers.{index}.attention_conv"),
            feed_forward=convolved(layer.feed_forward, f"layers.{index}.mlp_conv"),
        )
        for index, layer in enumerate(spec.decoder.layers)
    )
    spec = replace(
        spec,
        decoder=replace(spec.decoder, layers=tuple(layers)),
        state_projection=linear("candidate_selector.hidden_projection", rank, hidden),
    )
    codebooks = {
        f"{name}s": tensors.take(f"candidate_selector.{name}_codebook", spec.vocab_size, rank)
        for name in ("predecessor", "successor")
    }
    top_k = min(config.count("selector_top_k", 16), spec.decoder.output.shape[0])
    return DFlash2.bind(spec, tensors, **block, **codebooks, top_k=top_k)


def _layer_config(config: Config) -> Config:
    if _SPECULATORS not in config:
        if not config.flag("use_swa"):
            return config
        window = config.get("swa_window_size", config.get("sliding_window"))
        depth = min(config.count("num_hidden_layers"), 4096)
        return config.updated(
            {"sliding_window": window, "layer_types": ["sliding_attention"] * depth}
        )
    # It inherits its target's RoPE options, but is trained with one RoPE on the whole of each head.
    own = config.section(_SPECULATORS)
    rope = own.section("rope_parameters")
    rope = rope.section("sliding_attention") if "sliding_attention" in rope else rope
    whole = {"partial_rotary_factor": 1}
    return own.updated(whole | {"rope_parameters": rope.updated(whole).values})


def _spec(config: Config, target_layers: int) -> HeadSpec:
    """Attention within a block goes both ways, but by default not in a layer with a window."""
    own = _layer_config(config)
    own = own.updated({"is_causal": own.get("is_causal", config.get("causal"))})
    slides = "sliding_attention" in own.get("layer_types", [])
    decoder = read_decoder(
        own.updated({"model_type": "qwen3", "architectures": None}),
        use_sliding_window=slides,
        is_causal=None,
        final_logit_softcapping=None,
    )
    hidden, features = (
        decoder.hidden_size,
        _feature_layers(config, len(decoder.layers), target_layers),
    )
    target_size, both_ways = (
        config.count("target_hidden_size", hidden),
        config.flag("sliding_window_non_causal", config.get("speculators_model_type") == "dflash2"),
    )

    def for_a_block(layer: Layer) -> Layer:
        window = attention_of(layer).window
        is_causal = own.flag("is_causal", bool(window) and not both_ways)
        layer = with_attention(layer, bidirectional=not is_causal)
        if window and _SPECULATORS in config:  # it counts that much context, before the block
            return with_attention(layer, window=window + 1, window_from_block=True)
        return layer

    outputs, cap_key = (
        config.count("draft_vocab_size", decoder.output.shape[0]),
        "final_logit_softcapping",
    )
    decoder = replace(
        decoder,
        input=ContextInput(
            embedding=decoder.input.embedding, scale=config.number("input_embedding_scale", 1)
        ),
        layers=tuple(map(for_a_block, decoder.layers)),
        output=Weight(decoder.output.name, (outputs, hidden)),
        logit_scale=config.number("output_multiplier", 1),
        logit_cap=config.number(cap_key) if config.get(cap_key) else 0,
    )
    fusion = FeatureFusion(
        linear("fc", hidden, len(features) * target_size),
        post_norm=norm_like(decoder.final_norm, "hidden_norm", hidden),
    )
    return HeadSpec(decoder=decoder, target_layers=features, target_size=target_size, fusion=fusion)


def _feature_layers(config: Config, depth: int, target_layers: int) -> tuple[int, ...]:
    """The target's layers whose inputs are fused. `target_layer_ids` names outputs."""
    if config.get("aux_hidden_state_layer_ids"):
        return tuple(config.entries("aux_hidden_state_layer_ids", None, int))
    span = config.count("num_target_layers", target_layers) - 4
    evenly = [round(1 + index * span / max(depth - 1, 1)) for index in range(depth)]
    usual = evenly if depth > 1 else [(span + 4) // 2]
    return tuple(layer + 1 for layer in config.entries("target_layer_ids", None, int, usual))
