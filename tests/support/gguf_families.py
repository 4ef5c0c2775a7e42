"""Tiny models of each family that GGUF can hold, with weights that never change."""

import zlib

import torch

from support.families import (
    CASES,
    GEMMA,
    GEMMA_ROPE,
    GRANITE,
    LLAMA3,
    LONGROPE,
    PHI3,
    SMOLLM3,
    YARN,
)
from support.gguf_files import random_bytes
from support.reference import is_multiplier, reference, weights_of
from support.tiny import VOCAB, load, native_logits, write_tokenizer

TOKENS = [(position * position + 7 * position) % VOCAB for position in range(40)]

# What GGUF can express. It has no key for Gemma's own scale, or for the layers without RoPE.
FAMILIES = {
    name: CASES[name]
    for name in ("llama", "llama-tied", "llama-biases", "linear-rope", "mistral", "granite-biases")
}
FAMILIES |= {name: CASES[name] for name in ("qwen2", "qwen2-yarn", "qwen3")}
FAMILIES |= {
    "llama3-rope": {"rope_parameters": LLAMA3},
    "granite": GRANITE,
    "smollm3": SMOLLM3 | {"no_rope_layer_interval": 4, "num_hidden_layers": 5},
    "gemma3": GEMMA
    | GEMMA_ROPE
    | {"sliding_window_pattern": 6, "num_hidden_layers": 7, "query_pre_attn_scalar": 16},
    "phi3": PHI3,
    "phi3-longrope": PHI3
    | {"partial_rotary_factor": 0.67, "original_max_position_embeddings": 512}
    | {"rope_parameters": LONGROPE},
}
FAMILIES |= {name: CASES[name] for name in ("ministral3", "granitemoe", "qwen3-moe", "lfm2")}
FAMILIES |= {name: CASES[name] for name in ("gemma4", "gemma4-small", "gemma4-moe")}
FAMILIES |= {name: CASES[name] | {"linear_key_head_dim": 20} for name in ("qwen3.5", "qwen3.5-moe")}
FAMILIES |= {
    "mixtral": CASES["mixtral"] | {"sliding_window": None},
    "lfm2-moe": CASES["lfm2-moe"] | {"routed_scaling_factor": 1.0},
    "gpt-oss": CASES["gpt-oss"]
    | {"swiglu_limit": 7.0, "rope_parameters": YARN | {"rope_theta": 500.0}},
}


def write_folder(folder, changes):
    model = reference(changes)
    for name, parameter in weights_of(model):
        values = random_bytes(zlib.crc32(name.encode()), *parameter.shape) / 256 - 0.5
        values *= min(4 / parameter.shape[-1] ** 0.5, 1 if "layer_scalar" in name else 4)
        is_scale = is_multiplier(model, name)
        parameter.data = torch.from_numpy(values + is_scale).float()
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def logits_of(source):
    """With llama.cpp's default context, which decides the regime of longrope."""
    return native_logits(load(source, max_context=512), TOKENS)
