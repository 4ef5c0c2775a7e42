"""Each family from GGUF, against llama.cpp and against the checkpoint that it was converted from.

llama.cpp's logits are recorded. With its programs on the path, as `.ci/run` puts them, it is run
too, and with DRAFTLINE_RECORD=1 they are recorded again.
"""

import os
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from llama_api import Llama, library
from support.families import (
    CASES,
)
from support.gguf_families import FAMILIES, TOKENS, logits_of, write_folder
from support.gguf_files import WHOLE_SPANS, convert, setting
from support.tiny import load, native_logits

from draftline import LLM, ModelError
from draftline.checkpoint.tensors import BLOCK_TYPES

RECORDED = Path(__file__).with_name("llama-cpp-logits.npz")
FLOAT_TOLERANCE = 0.01  # the largest difference, as a share of the logits' deviation
BLOCK_TOLERANCE = 0.05  # the deviation of the differences: each engine rounds inputs in its own way

FILES = {name: (changes, "F32") for name, changes in FAMILIES.items()}
FILES |= {
    name: (WHOLE_SPANS | {"num_hidden_layers": 1}, name) for name in ("F16", "BF16", *BLOCK_TYPES)
}


def write_file(case, folder):
    changes, type_name = FILES[case]
    return convert(write_folder(folder / "model", changes), type_name=type_name)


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


@pytest.mark.parametrize(
    "changes", [*FAMILIES.values(), CASES["phi3"], CASES["lfm3"], CASES["mistral-window"]]
)
def test_the_logits_of_the_original(changes, tmp_path):
    """The last three are not compared with llama.cpp, whose build here lacks LFM3, and applies no
    window to Phi-3 or Mistral."""
    folder = write_folder(tmp_path / "model", changes)
    window = {"llama.attention.sliding_window": 8} if changes is CASES["mistral-window"] else {}
    original, converted = load(folder), load(convert(folder, edit=setting(window)))
    assert converted.info == original.info
    assert abs(native_logits(converted, TOKENS) - native_logits(original, TOKENS)).max() < 2e-3


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"general.architecture": "rwkv7"}, "architecture 'rwkv7'.*safetensors"),
        ({"general.architecture": "clip"}, "for images"),
        ({"general.type": "adapter"}, "adapter in GGUF.*PEFT"),
        ({"llama.attention.causal": False}, "sets 'llama.attention.causal'"),
        ({"llama.rope.scaling.type": "dynamic"}, "sets rope.scaling.type"),
        ({"llama.rope.dimension_count": 8}, "partial_rotary_factor.*safetensors"),
        ({"llama.block_count": None}, "block_count in the GGUF header"),
        ({"llama.block_count": 1}, "layers.1.* has no place"),
        ({"llama.feed_forward_length": 2**30}, "do not fit its GGUF header.*use another file"),
        ({"tokenizer.ggml.pre": "unheard-of"}, "pre of .* is 'unheard-of'"),
        ({"tokenizer.ggml.pre": None}, "pre of .* is 'missing'"),
        ({"tokenizer.ggml.model": "t5"}, "model of .* is 't5'"),
        ({"llama.attention.clamp_kqv": 8.0}, "sets 'llama.attention.clamp_kqv' to 8.0"),
        ({"llama.attention.unheard_of": 2}, "sets 'llama.attention.unheard_of' to 2"),
        ({"llama.embedding_scale": 12.0}, "sets 'llama.embedding_scale'"),
        ({"llama.hidden_activation": "relu"}, "sets hidden_act to 'relu'"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, "sets 'tokenizer.ggml.normalizer"),
        ({"prism.hadamard.version": 1}, "prism.hadamard.version.*weights are rotated"),
        ({"general.hadamard": True}, "weights are rotated"),
        ({"someone.update_scale": 2.0}, "sets 'someone.update_scale'"),
        ({"someone.weights.transform": "fwht"}, "sets 'someone.weights.transform'"),
        ({"someone.signs": [1, -1]}, "sets 'someone.signs'.*gguf-new-metadata"),
    ],
)
def test_what_is_not_read_is_named(keys, cause, folder):
    with pytest.raises(ModelError, match=cause):
        LLM(convert(folder, edit=setting(keys)))


def test_keys_that_change_nothing(folder, tmp_path):
    keys = {"quantize.imatrix.chunks_count": 125, "general.tags": ["a"], "training.epochs": 3}
    keys |= {
        "mradermacher.quantize_version": "2",
        "converter.transformers_version": "4.57",
        "llama.rope.scaling.type": "",
        "mradermacher.quantized_at": "2026",
        "x.version": 2,
    }
    keys |= {"llama.vocab_size": 258, "llama.expert_group_count": 0, "llama.pooling_type": 0}
    keys |= {"llama.attention.causal": True, "llama.rope.freq_base_swa": 1e4}
    keys |= {"llama.vision.block_count": 27, "tokenizer.ggml.add_sep_token": False}
    noted = convert(folder, tmp_path / "noted.gguf", edit=setting(keys))
    assert (logits_of(noted) == logits_of(convert(folder))).all()
