"""Brings the keys and tensors of Ollama's converter, and of others' options, to llama.cpp's usual
spelling, which is the only one that the rest of the package knows."""

import re
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import Any

from draftline.checkpoint.gguf.tensors import LAYER
from draftline.checkpoint.tensors import Rows, StoredTensor, Tensor

Values = dict[str, Any]

_ARCHITECTURE, _KIND, _PRE = "general.architecture", "tokenizer.ggml.model", "tokenizer.ggml.pre"
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling_beta": "attention.temperature_scale",
    "attention.head_dim": "attention.key_length",
}
_UNSET = {"rope.scaling.type": ("", "default"), "rope.scaling.original_context_length": (0,)}
_TENSORS = {
    r"\.ssm_dt$": ".ssm_dt.bias",
    r"\.attn_sinks$": ".attn_sinks.weight",
    r"\.attn_out\.": ".attn_output.",
    r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale",
}
# Ollama writes "default" for a tokenizer that it does not recognise.
_FAMILY_PRE = {"mistral3": "tekken", "gpt-oss": "gpt-4o", "qwen35": "qwen35", "qwen35moe": "qwen35"}
_FAMILY_PRE |= dict.fromkeys(("qwen2", "qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"), "qwen2")
_FAMILY_PRE |= dict.fromkeys(("lfm2", "lfm2moe"), "lfm2")


def respelled_keys(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Values:
    stated = str(metadata.get(_ARCHITECTURE))
    name = {"gptoss": "gpt-oss"}.get(stated, stated)
    own, others = Values(), {_ARCHITECTURE: name}
    for key, value in metadata.items():
        if not key.startswith(f"{stated}."):
            others.setdefault(key, value)
        elif (key := key.removeprefix(f"{stated}.")) in _UNSET and value in _UNSET[key]:
            continue
        elif key not in _KEYS:
            own[key] = value
        elif value:
            own.setdefault(_KEYS[key], value)
    if (fix := _FIXES.get(stated)) and (
        stated != "gemma3" or _is_ollamas_gemma3(metadata, tensors)
    ):
        own |= fix(own, tensors)
    others |= _tokenizer_fixes(name, metadata, tensors)
    return others | {f"{name}.{key}": value for key, value in own.items()}


def _is_ollamas_gemma3(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> bool:
    """llama.cpp's converter writes an epsilon, and none of these."""
    marks = ("v.", "mm.", "gemma3.mm.", "gemma3.rope.local.", "tokenizer.ggml.add_padding_token")
    has_epsilon = "gemma3.attention.layer_norm_rms_epsilon" in metadata
    return not has_epsilon or any(name.startswith(marks) for name in (*metadata, *tensors))


def _gemma3(keys: Values, tensors: Mapping[str, Tensor]) -> Values:
    """Ollama's files lack RoPE's keys, and the 1B's claims a cap on its logits. Ollama corrects
    them by the number of layers, and so does this."""
    fixes: Values = {"rope.freq_base": keys.get("rope.freq_base", 1e6)}
    if keys.get("attention.sliding_window") and keys.get("block_count") in (26, 34, 48, 62):
        fixes["final_logit_softcapping"] = None
        if keys.get("block_count") != 26:
            fixes["rope.scaling.factor"] = keys.get("rope.scaling.factor", 8.0)
    return fixes


def _gpt_oss(keys: Values, tensors: Mapping[str, Tensor]) -> Values:
    return {"rope.scaling.type": keys.get("rope.scaling.type", "yarn")}


def _lfm2(keys: Values, tensors: Mapping[str, Tensor]) -> Values:
    """Some files have the width from before the config's own adjustment."""
    gate = tensors.get("blk.0.ffn_gate.weight")
    return {"feed_forward_length": gate.shape[0]} if gate else {}


_FIXES: dict[str, Callable[[Values, Mapping[str, Tensor]], Values]] = {
    "gemma3": _gemma3,
    "gptoss": _gpt_oss,
    "lfm2": _lfm2,
}


def _tokenizer_fixes(name: str, metadata: Mapping[str, Any], tensors: Container[str]) -> Values:
    if name == "gemma4" and metadata.get(_KIND) == "llama":  # its scores are only the ids
        return {_KIND: "gemma4"}
    is_ollamas_lfm2 = name == "lfm2" and "output_norm.weight" in tensors
    if metadata.get(_PRE) not in (None, "", "default") and not is_ollamas_lfm2:
        return {}
    tokens = metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, list) and tokens[128009:128010] == ["<|eot_id|>"]:
        return {_PRE: "llama-bpe"}
    return {_PRE: _FAMILY_PRE[name]} if name in _FAMILY_PRE else {}


def respelled_tensors(
    stored: Mapping[str, StoredTensor], architecture: str, own_names: Container[str]
) -> dict[str, Tensor]:
    """`own_names` are those in a layer that the architecture reads itself."""
    named = {}
    for name, tensor in stored.items():
        for pattern, replacement in _TENSORS.items():
            name = re.sub(pattern, replacement, name)
        named[name] = tensor
    tensors = _with_factors(named, own_names)
    for name in list(tensors):
        if found := re.fullmatch(r"(.+\.)(attn_qkv_gate|ssm_beta_alpha|attn_qkv)(\.\w+)", name):
            layer, part, kind = found.groups()
            sizes, first = _fused_sizes(tensors, layer, part, kind, architecture), 0
            for piece, size in sizes.items():
                tensors[f"{layer}{piece}{kind}"] = Rows.of(tensors[name], first, size)
                first += size
            if sizes:
                del tensors[name]
    return tensors


def _with_factors(stored: dict[str, StoredTensor], own_names: Container[str]) -> dict[str, Tensor]:
    """NVFP4 matrices come with a factor, and with one for 4-bit activations, which ours are not."""
    tensors: dict[str, Tensor] = dict(stored)
    for name, factor in stored.items():
        part, _, kind = name.rpartition(".")
        matrix, in_layer = stored.get(f"{part}.weight"), LAYER.fullmatch(name)
        if not matrix or len(matrix.shape) < 2 or (in_layer and in_layer[2] in own_names):
            continue
        if (
            kind == "scale"
            and factor.shape == (matrix.shape[:-2] or (1,))
            and factor.dtype == "F32"
        ):
            tensors[f"{part}.weight"] = replace(matrix, factor=factor)
            del tensors[name]
        elif kind == "input_scale":
            del tensors[name]
    return tensors


def _fused_sizes(
    tensors: Mapping[str, Tensor], layer: str, part: str, kind: str, architecture: str
) -> dict[str, int]:
    """The rows of each matrix within a fused one. It is empty for one that stays whole."""
    rows = tensors[f"{layer}{part}{kind}"].shape[0]
    output = tensors.get(f"{layer}{'attn_output' if part == 'attn_qkv' else 'ssm_out'}.weight")
    if not output or architecture == "phi3":
        return {}
    width = output.shape[-1]
    if part == "attn_qkv":
        queries = width * (2 if architecture.startswith("qwen35") else 1)  # with their gates
        sizes = {"attn_q": queries, **dict.fromkeys(("attn_k", "attn_v"), (rows - queries) // 2)}
    elif part == "attn_qkv_gate":
        sizes = {"attn_qkv": rows - width, "attn_gate": width}
    else:
        sizes = dict.fromkeys(("ssm_beta", "ssm_alpha"), rows // 2)
    return sizes if min(sizes.values()) > 0 and sum(sizes.values()) == rows else {}
