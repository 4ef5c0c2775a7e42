"""Turns a GGUF file's metadata into a config as transformers spells it. Where a key is absent, its
value is the one that llama.cpp assumes."""

from collections.abc import Mapping

from draftline.checkpoint.config import Config
from draftline.checkpoint.gguf.architectures import (
    Architecture,
    Values,
    by_layer,
    not_implemented,
)
from draftline.checkpoint.gguf.keys import WatchedKeys, refuse_unread
from draftline.checkpoint.tensors import Tensor

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
"""They belong to the config."""

_YARN_KEYS = {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_log_multiplier": "mscale_all_dim",
}


def read_config(
    architecture: Architecture, metadata: Config, tensors: Mapping[str, Tensor]
) -> Config:
    """`tensors` are under the file's names."""
    prefix = f"{metadata.get('general.architecture')}."
    own = WatchedKeys(
        {
            key.removeprefix(prefix): value
            for key, value in metadata.values.items()
            if key.startswith(prefix)
        }
    )
    keys = metadata.with_values(own)
    hidden_size, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    head_dim = keys.count("attention.key_length", hidden_size // heads)
    embedding = tensors.get("token_embd.weight")
    values = {
        "model_type": architecture.model_type,
        "vocab_size": embedding.shape[0] if embedding else _tokens_in(metadata),
        "hidden_size": hidden_size,
        "intermediate_size": (inner := max(by_layer(keys, "feed_forward_length", 0))),
        "num_hidden_layers": keys.count("block_count")
        - keys.count("nextn_predict_layers", 0, lowest=0),
        "num_attention_heads": heads,
        "num_key_value_heads": max(by_layer(keys, "attention.head_count_kv", heads)),
        "head_dim": head_dim,
        "max_position_embeddings": keys.count("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon", 1e-6),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "num_experts": keys.count("expert_count", 0, lowest=0),
        "num_experts_per_tok": keys.get("expert_used_count"),
        "moe_intermediate_size": keys.get("expert_feed_forward_length", inner),
    }
    values |= _rope(keys, tensors, head_dim)
    if activation := keys.get("hidden_activation"):
        values |= dict.fromkeys(("hidden_act", "hidden_activation"), activation)
    values |= architecture.own_values(keys, values | {"tensors": tensors, "metadata": metadata})
    if own.unread.get("rope.freq_base_swa") == values.get("rope_theta"):
        own.unread.pop("rope.freq_base_swa", None)
    refuse_unread(metadata, prefix, own.unread)
    return metadata.with_values(values)


def _rope(keys: Config, tensors: Mapping[str, Tensor], head_dim: int) -> Values:
    width, kind = keys.count("rope.dimension_count", head_dim), keys.get("rope.scaling.type")
    context_length = keys.count("context_length")
    trained_length = keys.count("rope.scaling.original_context_length", context_length)
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear")) or 1
    divisors, short_factors, long_factors = map(tensors.get, ROPE_TENSORS)
    scale = keys.number("rope.scaling.attn_factor", 1)
    scaling: Values = {"rope_type": "linear", "factor": 1 if kind == "none" else factor}
    if table := divisors or short_factors:
        if scaling["factor"] != 1 and kind != "longrope":
            raise not_implemented(keys, "rope.scaling.factor")
        if table.shape != (width // 2,):
            raise keys.invalid("rope.dimension_count", f"twice the {table.shape[0]} RoPE factors")
        # Llama 3's divisors hold at any length, and Phi-3's short factors up to the trained one.
        trained_length = context_length if divisors else trained_length
        scaling = {"rope_type": "longrope", "attention_factor": scale}
        scaling["short_factor"] = table.read_f32().tolist()
        if long_factors and long_factors.shape == table.shape:
            scaling["long_factor"] = long_factors.read_f32().tolist()
    elif kind == "yarn":
        scaling |= _yarn(keys, scale)
    elif scale != 1:
        raise not_implemented(keys, "rope.scaling.attn_factor")
    elif kind not in (None, "none", "linear"):
        raise not_implemented(keys, "rope.scaling.type")
    return {
        "rope_theta": keys.number("rope.freq_base", 1e4),
        "rope_scaling": scaling,
        "original_max_position_embeddings": trained_length,
        "partial_rotary_factor": 1 if width == head_dim else (width + 0.5) / head_dim,  # truncated
    }


def _yarn(keys: Config, scale: float) -> Values:
    if keys.get("rope.scaling.yarn_ext_factor", 1) not in (1, -1):  # -1 asks for the usual
        raise not_implemented(keys, "rope.scaling.yarn_ext_factor")
    scaling: Values = {"rope_type": "yarn", "mscale": keys.get("rope.scaling.mscale", 1)}
    scaling |= {name: keys.get(f"rope.scaling.{key}") for key, name in _YARN_KEYS.items()}
    # Converters copy either of two options here. transformers' `attention_factor` replaces YaRN's
    # scale, which is over 1. vLLM's `attn_factor` multiplies that scale, to bring it down.
    given = keys.number("rope.scaling.yarn_attn_factor", 1)
    scaling["attention_factor"] = given if given > 1 else None
    scale *= min(given, 1)
    return scaling if scale == 1 else scaling | {"attn_factor": scale}


def _tokens_in(metadata: Config) -> int:
    """For a head, which may have no embedding."""
    return len(metadata.entries("tokenizer.ggml.tokens", None, str, [""]))
