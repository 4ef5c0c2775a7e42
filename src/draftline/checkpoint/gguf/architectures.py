"""Turns a GGUF file's metadata into a config as transformers spells it. An architecture is a row in
`ARCHITECTURES`. Where a key is absent, its value is the one that llama.cpp assumes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from draftline.checkpoint.config import Config
from draftline.checkpoint.tensors import Tensor
from draftline.errors import ModelError

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
"""They belong to the config."""

_Values = dict[str, Any]

# Keys that alter the arithmetic, and the value that leaves it alone.
_NEUTRAL = {
    "expert_count": 0,
    "attention.causal": True,
    "attention.temperature_scale": 0,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
}
_YARN_KEYS = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_log_multiplier": "mscale_all_dim",
}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    own_values: Callable[[Config, _Values], _Values] = lambda keys, usual: {}
    """Its additions to the usual config."""
    interleaved: bool = False
    """Whether the converter permuted the rows of the queries and keys."""
    norms_plus_one: bool = False
    renamed: Mapping[str, str] = field(default_factory=dict)
    mend: Callable[[Config], Config] = lambda keys: keys
    """Corrects what is known to be wrong in published files."""


def _granite(keys: Config, usual: _Values) -> _Values:
    if not keys.flag("rope.scaling.finetuned", True):  # which llama.cpp takes to turn RoPE off
        raise _not_implemented(keys, "rope.scaling.finetuned")
    return {
        "embedding_multiplier": keys.number("embedding_scale", 1),
        "attention_multiplier": keys.number("attention.scale", usual["head_dim"] ** -0.5),
        "residual_multiplier": keys.number("residual_scale", 1),
        "logits_scaling": keys.number("logit_scale"),
    }


def _window(keys: Config, usual: _Values) -> _Values:
    return {"sliding_window": keys.count("attention.sliding_window", 0, lowest=0) or None}


def _gemma3(keys: Config, usual: _Values) -> _Values:
    depth, key = usual["num_hidden_layers"], "attention.sliding_window_pattern"
    values = _window(keys, usual)
    if isinstance(keys.get(key), list):
        sliding = keys.entries(key, depth, int)
        values["layer_types"] = [f"{'sliding' if flag else 'full'}_attention" for flag in sliding]
    else:
        values["sliding_window_pattern"] = keys.count(key, 6)
    # No key says that the 27B, which has 62 layers, scales its queries in its own way.
    width = usual["hidden_size"] / usual["num_attention_heads"]
    return values | {
        "query_pre_attn_scalar": width if depth == 62 else usual["head_dim"],
        "rope_local_base_freq": keys.number("rope.freq_base_swa", 1e4),
    }


def _mend_gemma3(keys: Config) -> Config:
    """Ollama's files have names of their own for RoPE's keys, or lack them, and the 1B's claims a
    cap on its logits. Ollama corrects them by the number of layers, and so does this."""
    mended: _Values = {
        "rope.freq_base": keys.get("rope.freq_base", keys.get("rope.global.freq_base", 1e6)),
        "rope.freq_base_swa": keys.get("rope.freq_base_swa", keys.get("rope.local.freq_base")),
    }
    if keys.get("attention.sliding_window") and keys.get("block_count") in (26, 34, 48, 62):
        mended["final_logit_softcapping"] = None
        if keys.get("block_count") != 26 and "rope.scaling.factor" not in keys:
            mended["rope.scaling.factor"] = 8.0
    return keys.updated(mended)


ARCHITECTURES = {
    "llama": Architecture("llama", interleaved=True),  # Mistral is converted to this too
    "mistral3": Architecture("mistral", _window, interleaved=True),
    "granite": Architecture("granite", _granite, interleaved=True),
    "smollm3": Architecture("smollm3", interleaved=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "phi3": Architecture("phi3", _window, renamed={"ffn_up": "mlp.gate_up_proj"}),
    "gemma3": Architecture(
        "gemma3_text",
        _gemma3,
        norms_plus_one=True,
        renamed={
            "post_attention_norm": "post_attention_layernorm",
            "ffn_norm": "pre_feedforward_layernorm",
            "post_ffw_norm": "post_feedforward_layernorm",
        },
        mend=_mend_gemma3,
    ),
}


def architecture_of(metadata: Config) -> Architecture:
    name = str(metadata.get("general.architecture"))
    if metadata.get("general.type") == "adapter":
        raise ModelError(
            f"{metadata.model} is a LoRA adapter in GGUF, which is not read; "
            "give the PEFT adapter that it was made from"
        )
    if name == "clip":
        raise ModelError(f"{metadata.model} is a model's part for images; give its main file")
    if name not in ARCHITECTURES:
        raise ModelError(
            f"{metadata.model} has the architecture {name!r:.60}, which is not read from GGUF; "
            "use the original safetensors checkpoint, which PyTorch may run"
        )
    return ARCHITECTURES[name]


def read_config(metadata: Config, tensors: Mapping[str, Tensor]) -> Config:
    """`tensors` are under the file's names."""
    architecture, prefix = architecture_of(metadata), f"{metadata.get('general.architecture')}."
    own = {
        key.removeprefix(prefix): value
        for key, value in metadata.values.items()
        if key.startswith(prefix)
    }
    keys = architecture.mend(metadata.with_values(own))
    for key, neutral in _NEUTRAL.items():
        if keys.get(key, neutral) != neutral:
            raise _not_implemented(keys, key)
    hidden_size, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    head_dim = keys.count("attention.key_length", hidden_size // heads)
    embedding = tensors.get("token_embd.weight")
    values = {
        "model_type": architecture.model_type,
        "vocab_size": embedding.shape[0] if embedding else 1,
        "hidden_size": hidden_size,
        "intermediate_size": keys.count("feed_forward_length"),
        "num_hidden_layers": keys.count("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.count("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys.count("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon", 1e-6),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
    }
    values |= _rope(keys, tensors, head_dim)
    return metadata.with_values(values | architecture.own_values(keys, values))


def _rope(keys: Config, tensors: Mapping[str, Tensor], head_dim: int) -> _Values:
    width, kind = keys.count("rope.dimension_count", head_dim), keys.get("rope.scaling.type")
    context_length = keys.count("context_length")
    trained_length = keys.count("rope.scaling.original_context_length", context_length)
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear")) or 1
    divisors, short_factors, _ = map(tensors.get, ROPE_TENSORS)
    scale = keys.number("rope.scaling.attn_factor", 1)
    scaling: _Values = {"rope_type": "linear", "factor": 1 if kind == "none" else factor}
    if table := divisors or short_factors:
        if scaling["factor"] != 1 and kind != "longrope":
            raise _not_implemented(keys, "rope.scaling.factor")
        if table.shape != (width // 2,):
            raise keys.invalid("rope.dimension_count", f"twice the {table.shape[0]} RoPE factors")
        # Llama 3's divisors hold at any length, and Phi-3's short factors up to the trained one.
        trained_length = context_length if divisors else trained_length
        scaling = {"rope_type": "longrope", "attention_factor": scale}
        scaling["short_factor"] = table.read_f32().tolist()
    elif scale != 1:
        raise _not_implemented(keys, "rope.scaling.attn_factor")
    elif kind == "yarn":
        scaling |= {"rope_type": "yarn", "mscale": 1}
        scaling |= {name: keys.get(f"rope.scaling.{key}") for key, name in _YARN_KEYS.items()}
    elif kind not in (None, "none", "linear"):
        raise _not_implemented(keys, "rope.scaling.type")
    return {
        "rope_theta": keys.number("rope.freq_base", 1e4),
        "rope_scaling": scaling,
        "original_max_position_embeddings": trained_length,
        "partial_rotary_factor": 1 if width == head_dim else (width + 0.5) / head_dim,  # truncated
    }


def _not_implemented(keys: Config, key: str) -> ModelError:
    return ModelError(
        f"{keys.model} sets {key} to {keys.get(key)!r:.80}, which changes the arithmetic and is "
        "not implemented; use the original safetensors checkpoint, which PyTorch may run"
    )
