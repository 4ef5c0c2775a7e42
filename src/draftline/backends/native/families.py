"""How each architecture varies the one layer loop."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from draftline.backends.native.settings import Settings


def _every_layer(config: Settings, count: int) -> list[bool]:
    return [True] * count


def _all_but_each(interval: int, count: int) -> list[bool]:
    return [(layer + 1) % interval != 0 for layer in range(count)]


def _qwen_sliding(config: Settings, count: int) -> list[bool] | None:
    first = config.count("max_window_layers", 28, lowest=0)
    return [it >= first for it in range(count)] if config.flag("use_sliding_window") else None


def _gemma_sliding(config: Settings, count: int) -> list[bool]:
    return _all_but_each(config.count("sliding_window_pattern", 6), count)


def _smollm_turning(config: Settings, count: int) -> list[bool]:
    """In spite of its name, `no_rope_layers` holds 1 for a layer that has RoPE."""
    usual = _all_but_each(config.count("no_rope_layer_interval", 4), count)
    return [bool(it) for it in config.each("no_rope_layers", count, int, usual)]


def _smollm_sliding(config: Settings, count: int) -> list[bool] | None:
    turning = _smollm_turning(config, count)
    return [not it for it in turning] if config.flag("use_sliding_window") else None


@dataclass(frozen=True)
class Family:
    classes: tuple[str, ...]
    defaults: Mapping[str, object]
    """What transformers assumes where the config is silent."""
    switches: tuple[str, ...] = ()
    """The options for biases that it honours."""
    sliding: Callable[[Settings, int], list[bool] | None] = lambda config, count: None
    """Which layers have a window unless `layer_types` says, or None if none may."""
    turning: Callable[[Settings, int], list[bool]] = _every_layer
    """Which layers have RoPE."""
    qkv_bias: bool = False
    head_norms: bool = False
    fused: bool = False
    """Queries, keys and values are stored as one matrix, and so are the gate and up."""
    gemma: bool = False
    """Norms follow the blocks too and are stored less one; embeddings and queries are scaled."""


_CONTEXT, _KV_HEADS = "max_position_embeddings", "num_key_value_heads"
_QWEN = {_CONTEXT: 32_768, _KV_HEADS: 32, "sliding_window": 4096}

FAMILIES = {
    "llama": Family(("LlamaForCausalLM",), {_CONTEXT: 2048}, ("attention_bias", "mlp_bias")),
    "mistral": Family(
        ("MistralForCausalLM",),
        {_CONTEXT: 131_072, _KV_HEADS: 8, "sliding_window": 4096},
        sliding=_every_layer,
    ),
    "qwen2": Family(("Qwen2ForCausalLM",), _QWEN, sliding=_qwen_sliding, qkv_bias=True),
    "qwen3": Family(
        ("Qwen3ForCausalLM",),
        _QWEN | {"head_dim": 128},
        ("attention_bias",),
        sliding=_qwen_sliding,
        head_norms=True,
    ),
    "phi3": Family(
        ("Phi3ForCausalLM",),
        {_CONTEXT: 4096, f"original_{_CONTEXT}": 4096, "rms_norm_eps": 1e-5},
        sliding=_every_layer,
        fused=True,
    ),
    "smollm3": Family(
        ("SmolLM3ForCausalLM",),
        {_CONTEXT: 32_768, _KV_HEADS: 4, "rope_theta": 2e6, "tie_word_embeddings": True},
        ("attention_bias", "mlp_bias"),
        sliding=_smollm_sliding,
        turning=_smollm_turning,
    ),
    "gemma3_text": Family(
        ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"),
        {
            _CONTEXT: 131_072,
            _KV_HEADS: 4,
            "vocab_size": 262_208,
            "num_attention_heads": 8,
            "head_dim": 256,
            "hidden_activation": "gelu_pytorch_tanh",
            "query_pre_attn_scalar": 256,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "sliding_window": 4096,
            "tie_word_embeddings": True,
        },
        ("attention_bias",),
        sliding=_gemma_sliding,
        head_norms=True,
        gemma=True,
    ),
}
