"""Each family from GGUF, against llama.cpp and against the checkpoint that it was converted from.

llama.cpp's logits are recorded. With its programs on the path, as `.ci/run` puts them, it is run
too, and with DRAFTLINE_RECORD=1 they are recorded again.
"""

import os
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from llama_api import Llama, library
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
from support.gguf_files import WHOLE_SPANS, convert, random_bytes, setting
from support.reference import is_multiplier, reference, weights_of
from support.tiny import VOCAB, load, native_logits, write_tokenizer

from draftline import LLM, ModelError
from draftline.checkpoint.registry import open_checkpoint
from draftline.checkpoint.tensors import BLOCK_TYPES

RECORDED = Path(__file__).with_name("llama-cpp-logits.npz")
TOKENS = [(position * position + 7 * position) % VOCAB for position in range(40)]
FLOAT_TOLERANCE = 0.01  # the largest difference, as a share of the logits' deviation
BLOCK_TOLERANCE = 0.05  # the deviation of the differences: each engine rounds inputs in its own way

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
FILES = {name: (changes, "F32") for name, changes in FAMILIES.items()}
FILES |= {
    name: (WHOLE_SPANS | {"num_hidden_layers": 1}, name) for name in ("F16", "BF16", *BLOCK_TYPES)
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


def write_file(case, folder):
    changes, type_name = FILES[case]
    return convert(write_folder(folder / "model", changes), type_name=type_name)


def logits_of(source):
    return native_logits(load(source), TOKENS)


def assert_close(found, expected, case):
    if case in BLOCK_TYPES or case == "BF16":  # llama.cpp rounds its inputs to bf16 too
        assert (found - expected).std() < BLOCK_TOLERANCE * expected.std()
    else:
        assert abs(found - expected).max() < FLOAT_TOLERANCE * expected.std()


@pytest.mark.skipif(not library(), reason="needs llama.cpp")
@pytest.mark.parametrize("case", FILES)
def test_llama_cpp_still_gives_what_is_recorded(case, tmp_path):
    with closing(Llama(write_file(case, tmp_path))) as peer:
        logits = peer.logits(TOKENS)[-1::-13]
    recorded = dict(np.load(RECORDED)) if RECORDED.exists() else {}
    if os.environ.get("DRAFTLINE_RECORD"):
        recorded[case] = logits
        np.savez(RECORDED, **recorded)
    assert_close(logits, recorded[case], case)


@pytest.mark.parametrize("case", FILES)
def test_the_logits_of_llama_cpp(case, tmp_path):
    assert_close(logits_of(write_file(case, tmp_path))[-1::-13], np.load(RECORDED)[case], case)


@pytest.mark.parametrize("changes", [*FAMILIES.values(), CASES["phi3"]])
def test_the_logits_of_the_original(changes, tmp_path):
    """The last has a sliding window, which llama.cpp does not apply to Phi-3."""
    folder = write_folder(tmp_path / "model", changes)
    original, converted = load(folder), load(convert(folder))
    assert converted.info == original.info
    assert abs(native_logits(converted, TOKENS) - native_logits(original, TOKENS)).max() < 2e-3


def test_gemma_as_ollama_writes_it(tmp_path):
    sizes = {"num_hidden_layers": 34, "hidden_size": 24, "intermediate_size": 8}
    folder = write_folder(tmp_path / "model", FAMILIES["gemma3"] | sizes)
    keys = dict.fromkeys(["freq_base", "freq_base_swa", "scaling.type", "scaling.factor"])
    keys |= {"global.freq_base": 500.0, "local.freq_base": 30.0}
    keys = {f"gemma3.rope.{key}": value for key, value in keys.items()}
    keys["gemma3.attention.layer_norm_rms_epsilon"] = None
    keys["gemma3.final_logit_softcapping"] = 30.0
    keys["gemma3.attention.sliding_window_pattern"] = [layer % 6 < 5 for layer in range(34)]

    def edit(writer):
        setting(keys)(writer)
        writer.kv_data[0]["tokenizer.ggml.tokens"].value.append("<image_soft_token>")
        writer.kv_data[0]["tokenizer.ggml.token_type"].value.append(3)
        for name in ("v.blk.0.attn_q.weight", "mm.mm_input_projection.weight"):
            writer.add_tensor(name, np.ones((3, 5), np.float16))

    path = convert(folder, tmp_path / "ollama.gguf", edit=edit)
    assert abs(logits_of(path) - logits_of(convert(folder))).max() < 2e-3
    assert open_checkpoint(path).tokenizer.token_id("<image_soft_token>") is None


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"general.architecture": "rwkv7"}, "architecture 'rwkv7'.*safetensors"),
        ({"general.architecture": "clip"}, "for images"),
        ({"general.type": "adapter"}, "adapter in GGUF.*PEFT"),
        ({"llama.attention.causal": False}, "sets attention.causal"),
        ({"llama.rope.scaling.type": "dynamic"}, "sets rope.scaling.type"),
        ({"llama.rope.dimension_count": 8}, "partial_rotary_factor.*safetensors"),
        ({"llama.block_count": None}, "block_count in the GGUF header"),
        ({"llama.block_count": 1}, "layers.1.* has no place"),
        ({"llama.feed_forward_length": 2**30}, "do not fit its GGUF header"),
        ({"tokenizer.ggml.pre": "unheard-of"}, "pre of .* is 'unheard-of'"),
        ({"tokenizer.ggml.pre": None}, "pre of .* is 'missing'"),
        ({"tokenizer.ggml.model": "t5"}, "model of .* is 't5'"),
    ],
)
def test_what_is_not_read_is_named(keys, cause, folder):
    with pytest.raises(ModelError, match=cause):
        LLM(convert(folder, edit=setting(keys)))
