"""DFlash block drafters (Chen et al. 2026), in the layouts of its authors, of `speculators` and of
transformers. Tensors go by their names in the first."""

from dataclasses import dataclass, replace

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
from draftline.models.heads.target import TargetShape, check_fit, check_layers
from draftline.models.spec import ContextInput, Weight

_MAX_BLOCK = 256
_IN_TRANSFORMERS = "muse_glimmer_assistant"


@dataclass(frozen=True, kw_only=True)
class DFlash(DecoderHead):
    block_size: int
    """The newest token and the masks after it."""
    mask_token: int
    first_guess: int
    """Where in the block the logits for the very next token are."""


def read_dflash(checkpoint: Checkpoint, target: TargetShape) -> DFlash | None:
    config = checkpoint.config
    marks = str([config.get("architectures"), config.get("speculators_model_type")]).lower()
    if "dflash2" in marks:
        raise ModelError(
            f"{checkpoint.name} is a DFlash 2 head, which is not read; use a DFlash one"
        )
    is_in_transformers = config.get("model_type") == _IN_TRANSFORMERS
    if not ("dflash" in marks or "dflash_config" in config or is_in_transformers):
        return None
    config = config.updated(config.section("dflash_config").values)
    if is_in_transformers:
        config = config.updated({"vocab_size": target.vocab_size, "is_causal": False})
        config = config.updated({"sliding_window": config.count("sliding_window") + 1})
    spec = _spec(config, target.layers)
    check_fit(checkpoint.name, target, spec.target_size, spec.vocab_size)
    check_layers(checkpoint.name, target, spec.target_layers)
    block_size, mask = (
        config.count("block_size", 16, lowest=2),
        config.count("mask_token_id", lowest=0),
    )
    if block_size > _MAX_BLOCK:
        raise config.invalid("block_size", f"at most {_MAX_BLOCK}")
    if mask >= spec.vocab_size:
        raise config.invalid("mask_token_id", "within the vocabulary")
    tensors = checkpoint.head_tensors()
    tensors.rename(r"^encoder\.", "")
    tensors.rename(r"^output_norm_enc\.", "hidden_norm.")
    first_guess = 0 if config.flag("sample_from_anchor") else 1
    return DFlash.bind(
        spec, tensors, block_size=block_size, mask_token=mask, first_guess=first_guess
    )


def _spec(config: Config, target_layers: int) -> HeadSpec:
    """Attention within a block goes both ways, but by default not in a layer with a window."""
    own = (
        config.section("transformer_layer_config")
        if "transformer_layer_config" in config
        else config
    )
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
        config.flag("sliding_window_non_causal"),
    )

    layers = (
        with_attention(
            layer,
            bidirectional=not own.flag(
                "is_causal", bool(attention_of(layer).window) and not both_ways
            ),
        )
        for layer in decoder.layers
    )
    outputs, cap_key = (
        config.count("draft_vocab_size", decoder.output.shape[0]),
        "final_logit_softcapping",
    )
    decoder = replace(
        decoder,
        input=ContextInput(
            embedding=decoder.input.embedding, scale=config.number("input_embedding_scale", 1)
        ),
        layers=tuple(layers),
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
