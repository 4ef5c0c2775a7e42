"""Files that are cut short, or whose headers lie. DRAFTLINE_CASES sets how long the fuzzing is."""

import os
import random
import struct
import tracemalloc

import gguf
import gguf_export
import numpy as np
import pytest
from support.gguf_families import FAMILIES, write_folder
from support.gguf_files import contents_of, convert, of_type, write_gguf
from support.tiny import write_model

from draftline import LLM, DraftlineError, ModelError
from draftline.checkpoint.gguf import spellings
from draftline.checkpoint.gguf.header import read_header
from draftline.checkpoint.identity import WeightFile

CASES = 5 * int(os.environ.get("DRAFTLINE_CASES", 200))
HUGE = [2**24, 2**31 - 1, 2**32 - 1, 2**40, 2**63, 2**64 - 1]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    folder = write_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1, **sizes)
    return convert(folder, type_name="Q4_0")


@pytest.fixture
def opened(tmp_path):
    def opened(data, size=None):
        (path := tmp_path / "model.gguf").write_bytes(data)
        os.truncate(path, size or len(data))
        return LLM(path, draft=None, threads=1)

    return opened


def test_a_file_cut_anywhere(whole, opened):
    data = whole.read_bytes()
    for size in [*range(4, 60), *range(60, len(data) - 32, 97)]:
        with pytest.raises(ModelError, match=r"cut short.*download or copy it again"):
            opened(data[:size])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"\n<!doctype html>", "web page"),
        (b"tjgg" + bytes(99), "does not start as a GGUF file"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "version 1"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
    ],
)
def test_other_things_under_the_name(data, cause, opened):
    with pytest.raises(ModelError, match=cause):
        opened(data)


@pytest.mark.parametrize("size", [None, 2**36])
@pytest.mark.parametrize("claim", HUGE[1:])
def test_absurd_sizes_take_no_memory(claim, size, whole, opened):
    """In a huge file of zeros, a count is not refuted by the file's length."""
    data = whole.read_bytes()

    def after(name, more):
        return data.index(name) + len(name) + more

    arrays = after(b"ggml.tokens", 8), after(b"ggml.tokens", 16), after(b"ggml.token_type", 8)
    for place in (8, 16, 24, *arrays, after(b"ffn_up.weight", 4), after(b"ffn_up.weight", 12)):
        tracemalloc.start()
        with pytest.raises(ModelError):
            opened(data[:place] + struct.pack("<Q", claim) + data[place + 8 :], size)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 5e6


@pytest.mark.parametrize("type_name", ["Q8_1", "Q8_K"])
def test_the_types_of_activations_are_not_read(type_name, target, tmp_path):
    def encode(name, values):
        if name != "blk.1.ffn_down.weight":
            return of_type("F16")(name, values)
        nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]][1]
        return np.zeros((2, nbytes), np.uint8), type_name

    gguf_export.write(target, tmp_path / "model.gguf", encode)
    with pytest.raises(ModelError, match=f"ffn_down.* as {type_name}, which is not read.*Q4_K_M"):
        LLM(tmp_path / "model.gguf")


def test_fuzzed_headers_load_or_are_refused_in_a_line(whole, opened):
    data, length, loaded = whole.read_bytes(), read_header(WeightFile.at(whole)).nbytes, 0
    # Most of a header is its vocabulary, so half of the changes go to the values of keys.
    keys = [*read_header(WeightFile.at(whole)).metadata, *read_header(WeightFile.at(whole)).tensors]
    ends = [data.index(key.encode()) + len(key) for key in keys]
    for case in range(CASES):
        draw, spoiled = random.Random(case), bytearray(data)
        for _ in range(draw.choice([1, 1, 2, 5])):
            place = draw.choice([draw.randrange(length), draw.choice(ends) + 4 * draw.randrange(7)])
            number = draw.choice([draw.randrange(14), draw.randrange(256), draw.choice(HUGE)])
            width = draw.choice([1, 4, 8])
            spoiled[place : place + width] = number.to_bytes(8, "little")[:width]
        try:
            opened(spoiled).chat([{"role": "user", "content": "Hi"}], max_tokens=2)
            loaded += 1
        except DraftlineError as error:
            assert str(error).isprintable() and len(str(error)) < 600, case
    assert 0 < loaded < CASES / 2


ODD_VALUES = [None, 0, 1, 3, -1, 2**31, 0.5, float("nan"), True, "", "llama", [1, 2], ["a"], [0.5]]
OTHER_KEYS = ["tokenizer.ggml.suppress_tokens", "split.count", "split.no", "general.sampling.temp"]
OTHER_TENSORS = ["attn_qkv", "attn_qkv_gate", "ssm_beta_alpha", "attn_out", "ffn_gate", "ffn_up"]


@pytest.mark.parametrize(
    "family", ["gemma3", "gemma4-moe", "gpt-oss", "lfm2", "phi3-longrope", "qwen3.5"]
)
def test_odd_keys_and_tensors_in_a_sound_header(family, tmp_path):
    """Spoiled bytes seldom get as far as the code that respells other converters' files."""
    keys, tensors = contents_of(convert(write_folder(tmp_path / "model", FAMILIES[family])))
    prefix, loaded = keys["general.architecture"], 0
    names = [*keys, *OTHER_KEYS, *(f"{prefix}.{key}" for key in spellings._KEYS)]
    names.remove("general.architecture")
    for case in range(CASES // 20):
        draw = random.Random(f"{family} {case}")
        changed, added = {draw.choice(names): draw.choice(ODD_VALUES)}, {}
        if draw.random() < 0.4:
            kind = draw.choice(["weight", "bias", "scale", "input_scale"])
            name = f"blk.{draw.randrange(3)}.{draw.choice(OTHER_TENSORS)}.{kind}"
            shape = draw.choices([1, 2, 48, 96], k=draw.randint(1, 3))
            changed, added = {}, {name: np.ones(shape, np.float32)}
        write_gguf(path := tmp_path / "odd.gguf", keys | changed, tensors | added)
        try:
            LLM(path, draft=None, threads=1).generate("Hi", max_tokens=2)
            loaded += 1
        except DraftlineError as error:
            assert str(error).isprintable() and len(str(error)) < 600, (changed, added)
    assert 0 < loaded < CASES // 20
