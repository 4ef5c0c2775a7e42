"""What is particular to each of GGUF's architectures: its keys, its tensors' names, and what its
converter changed. Where a key is absent, its value is the one that llama.cpp assumes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

from draftline.checkpoint.config import Config
from draftline.errors import ModelError

Values = dict[str, Any]

_PATTERN = "attention.sliding_window_pattern"


@dataclass(frozen=True)
class Architecture:
    model_type: str
    own_values: Callable[[Config, Values], Values] = lambda keys, usual: {}
    """Its additions to the usual config, which also has the file's `tensors` and `metadata`. A key
    that it does not read is refused."""
    interleaved: bool = False
    """Whether the converter permuted the rows of the queries and keys."""
    norms_plus_one: bool = False
    renamed: Mapping[str, str] = field(default_factory=dict)
    """transformers' names for tensors, with or without their last part."""
    is_head: bool = False


def _granite(keys: Config, usual: Values) -> Values:
    if not keys.flag("rope.scaling.finetuned", True):  # which llama.cpp takes to turn RoPE off
        raise not_implemented(keys, "rope.scaling.finetuned")
    return {
        "embedding_multiplier": keys.number("embedding_scale", 1),
        "attention_multiplier": keys.number("attention.scale", usual["head_dim"] ** -0.5),
        "residual_multiplier": keys.number("residual_scale", 1),
        "logits_scaling": keys.number("logit_scale"),
    }


def window(keys: Config, usual: Values) -> Values:
    values: Values = {"sliding_window": keys.count("attention.sliding_window", 0, lowest=0) or None}
    if isinstance(keys.get(_PATTERN), list):
        values["layer_types"] = _layer_types(
            keys.entries(_PATTERN, usual["num_hidden_layers"], int)
        )
    elif period := keys.count(_PATTERN, 0, lowest=0):
        layers = range(min(usual["num_hidden_layers"], 4096))
        values["layer_types"] = _layer_types([(index + 1) % period for index in layers])
    return values


def _layer_types(sliding: list[int]) -> list[str]:
    return [f"{'sliding' if flag else 'full'}_attention" for flag in sliding]


def _gemma3(keys: Config, usual: Values) -> Values:
    depth, values = usual["num_hidden_layers"], window(keys, usual)
    if not isinstance(keys.get(_PATTERN), list):
        values.pop("layer_types", None)
        values["sliding_window_pattern"] = keys.count(_PATTERN, 6)
    # No key says that the 27B, which has 62 layers, scales its queries in its own way.
    width = usual["hidden_size"] / usual["num_attention_heads"]
    return values | {
        "query_pre_attn_scalar": width if depth == 62 else usual["head_dim"],
        "rope_local_base_freq": keys.number("rope.freq_base_swa", 1e4),
    }


def _llama(keys: Config, usual: Values) -> Values:
    """Mistral and Mixtral are converted to this too."""
    values = window(keys, usual) if keys.get("attention.sliding_window") else {}
    if usual["num_experts"]:
        return values | {"model_type": "mixtral"}
    return values and values | {"model_type": "mistral"}


def _smollm3(keys: Config, usual: Values) -> Values:
    if keys.get(key := "attention.rope_pattern") is None:
        return {}
    return {"no_rope_layers": [*map(int, keys.entries(key, usual["num_hidden_layers"], int))]}


def _mistral3(keys: Config, usual: Values) -> Values:
    if not (growth := keys.get("attention.temperature_scale")):
        return window(keys, usual)
    period = usual["original_max_position_embeddings"]
    scaling = {"llama_4_scaling_beta": growth, "original_max_position_embeddings": period}
    return {"model_type": "ministral3", "rope_scaling": usual["rope_scaling"] | scaling}


def _qwen3_moe(keys: Config, usual: Values) -> Values:
    return {"norm_topk_prob": True}


def _gpt_oss(keys: Config, usual: Values) -> Values:
    return window(keys, usual) | {"intermediate_size": usual["moe_intermediate_size"]}


def _lfm2(keys: Config, usual: Values) -> Values:
    kv_heads = keys.entries("attention.head_count_kv", usual["num_hidden_layers"], int)
    if usual["num_experts"] and keys.get("expert_gating_func") != 2:  # sigmoid
        raise not_implemented(keys, "expert_gating_func")
    return {
        "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
        "conv_L_cache": keys.count("shortconv.l_cache"),
        "norm_eps": usual["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
        "num_dense_layers": keys.count("leading_dense_block_count", 0, lowest=0),
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1,
    }


def _lfm3(keys: Config, usual: Values) -> Values:
    values, tensors = _lfm2(keys, usual), usual["tensors"]
    attending = _layer_types(keys.entries(_PATTERN, usual["num_hidden_layers"], int))
    pairs = zip(values["layer_types"], attending, strict=True)
    return values | {
        "layer_types": ["conv" if mixer == "conv" else kind for mixer, kind in pairs],
        "sliding_window": keys.get("attention.sliding_window"),
        "use_sandwich_norm": "blk.0.post_ffw_norm.weight" in tensors,
        "use_attention_gate": any(name.endswith(".attn_gate.weight") for name in tensors),
        "rope_parameters": _rope_of_each_type(keys, usual),
    }


def _rope_of_each_type(keys: Config, usual: Values) -> Values:
    return {
        "full_attention": usual["rope_scaling"] | {"rope_theta": usual["rope_theta"]},
        "sliding_attention": {"rope_theta": keys.number("rope.freq_base_swa", 1e4)},
    }


def _qwen3_5(keys: Config, usual: Values) -> Values:
    heads, shared = keys.count("ssm.time_step_rank"), "expert_shared_feed_forward_length"
    # Ollama's files have no KV heads in the recurrent layers.
    flags = keys.get("attention.recurrent_layers") or keys.get("attention.head_count_kv")
    values = {}
    if isinstance(flags, list):
        is_linear = (
            flags if "attention.recurrent_layers" in keys else [not count for count in flags]
        )
        kinds = [f"{'linear' if flag else 'full'}_attention" for flag in is_linear]
        values["layer_types"] = kinds[: usual["num_hidden_layers"]]
    return values | {
        "full_attention_interval": keys.count("full_attention_interval", 4),
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_value_head_dim": keys.count("ssm.inner_size") // heads,
        "linear_value_heads_tiled": True,
        "shared_expert_intermediate_size": keys.get(shared, usual["intermediate_size"]),
    }


def gemma4(keys: Config, usual: Values) -> Values:
    depth, hidden = usual["num_hidden_layers"], "embedding_length_per_layer_input"
    sliding = keys.entries(_PATTERN, depth, int)
    kv_heads, widths = (
        by_layer(keys, key) for key in ("attention.head_count_kv", "feed_forward_length")
    )
    head_dims = usual["head_dim"], keys.count("attention.key_length_swa")
    if usual["partial_rotary_factor"] != 1:
        raise not_implemented(keys, "rope.dimension_count")
    if keys.get("rope.dimension_count_swa", head_dims[1]) != head_dims[1]:
        raise not_implemented(keys, "rope.dimension_count_swa")
    full = sliding.index(0) if 0 in sliding else 0
    return window(keys, usual) | {
        "per_layer_config": {
            str(index): {"head_dim": head_dims[bool(flag)], "num_key_value_heads": count}
            for index, (flag, count) in enumerate(zip(sliding, cycle(kv_heads), strict=False))
        },
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in usual["tensors"],
        "num_kv_shared_layers": keys.count("attention.shared_kv_layers", 0, lowest=0),
        "hidden_size_per_layer_input": keys.count(hidden, 0, lowest=0),
        "vocab_size_per_layer_input": usual["vocab_size"],
        "enable_moe_block": bool(usual["num_experts"]),
        "top_k_experts": usual["num_experts_per_tok"],
        "final_logit_softcapping": keys.get("final_logit_softcapping", 30),
        "rope_parameters": _rope_of_each_type(keys, usual),
    }


def by_layer(keys: Config, key: str, default: int | None = None) -> list[int]:
    """A size that may be one for each layer, or one for all."""
    if isinstance(keys.get(key), list) and keys.get(key):
        return keys.entries(key, None, int)
    return [keys.count(key, default, lowest=0)]


_AFTER_ATTENTION = {"post_attention_norm": "post_attention_layernorm"}
_GEMMA_NAMES = _AFTER_ATTENTION | {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
GEMMA4_NAMES = _GEMMA_NAMES | {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
_LFM2_NAMES = {
    "token_embd_norm": "model.embedding_norm",
    "output_norm": "model.embedding_norm",
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    "ffn_gate": "feed_forward.w1",
    "ffn_up": "feed_forward.w3",
    "ffn_down": "feed_forward.w2",
    "exp_probs_b.bias": "feed_forward.expert_bias",
    **{f"shortconv.{name}": f"conv.{name}" for name in ("conv", "in_proj", "out_proj")},
}
_LFM3_NAMES = _LFM2_NAMES | {
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "attn_gate": "self_attn.g_proj",
    "post_attention_norm": "post_operator_norm",
    "post_ffw_norm": "post_ffn_norm",
}
_QWEN3_5_NAMES = _AFTER_ATTENTION | {
    "attn_qkv": "tiled_linear_attn.in_proj_qkv",
    "attn_gate": "tiled_linear_attn.in_proj_z",
    "ssm_beta": "tiled_linear_attn.in_proj_b",
    "ssm_alpha": "tiled_linear_attn.in_proj_a",
    "ssm_conv1d": "tiled_linear_attn.conv1d",
    "ssm_a": "tiled_linear_attn.A_log",
    "ssm_dt.bias": "tiled_linear_attn.dt_bias",
    "ssm_norm": "tiled_linear_attn.norm",
    "ssm_out": "tiled_linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")},
}

ARCHITECTURES = {
    "llama": Architecture("llama", _llama, interleaved=True),
    "mistral3": Architecture("mistral", _mistral3, interleaved=True),
    "granite": Architecture("granite", _granite, interleaved=True),
    "granitemoe": Architecture("granitemoe", _granite, interleaved=True),
    "smollm3": Architecture("smollm3", _smollm3, interleaved=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
    "qwen3vl": Architecture("qwen3"),
    "qwen3vlmoe": Architecture("qwen3_moe", _qwen3_moe),
    "qwen35": Architecture("qwen3_5_text", _qwen3_5, norms_plus_one=True, renamed=_QWEN3_5_NAMES),
    "qwen35moe": Architecture(
        "qwen3_5_moe_text", _qwen3_5, norms_plus_one=True, renamed=_QWEN3_5_NAMES
    ),
    "phi3": Architecture("phi3", window, renamed={"ffn_up": "mlp.gate_up_proj"}),
    "gemma3": Architecture("gemma3_text", _gemma3, norms_plus_one=True, renamed=_GEMMA_NAMES),
    "gemma4": Architecture("gemma4_text", gemma4, renamed=GEMMA4_NAMES),
    "gpt-oss": Architecture(
        "gpt_oss", _gpt_oss, renamed=_AFTER_ATTENTION | {"attn_sinks.weight": "self_attn.sinks"}
    ),
    "lfm2": Architecture("lfm2", _lfm2, renamed=_LFM2_NAMES),
    "lfm2moe": Architecture("lfm2_moe", _lfm2, renamed=_LFM2_NAMES),
    "lfm3": Architecture("lfm3", _lfm3, renamed=_LFM3_NAMES),
}


def not_implemented(keys: Config, key: str) -> ModelError:
    return ModelError(
        f"{keys.model} sets {key} to {keys.get(key)!r:.80}, which changes the arithmetic and is "
        "not implemented; use the original safetensors checkpoint, which PyTorch may run"
    )
