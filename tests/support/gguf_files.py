"""Tiny GGUF files, and rows of random blocks of any type."""

import math
import zlib
from functools import cache

import gguf
import gguf_export
import numpy as np

from draftline.checkpoint.gguf.header import read_header
from draftline.checkpoint.gguf.tensors import stored_tensors
from draftline.checkpoint.identity import WeightFile
from draftline.checkpoint.tensors import BLOCK_TYPES, as_f32
from support.tiny import write_model

WHOLE_SPANS = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
"""A shape that every type fits."""


def dequantised(blocks, type_name):
    with np.errstate(all="ignore"):
        if type_name == "Q1_0":  # the package cannot read it; llama.cpp's logits check ours
            return as_f32(blocks, type_name)
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType[type_name])


def random_bytes(seed, *shape):
    """NumPy keeps the raw streams of its generators the same in every release."""
    return (np.random.PCG64(seed).random_raw(shape) >> 56).astype(np.uint8)


@cache
def _blocks_of_size(type_name, size):
    weights, nbytes = BLOCK_TYPES[type_name]
    candidates = random_bytes(0, (1 << 21) // weights, nbytes)
    with np.errstate(all="ignore"):
        values = dequantised(candidates, type_name) / size
        return candidates[(abs(values.std(axis=1) - 1) < 0.5) & (abs(values.mean(axis=1)) < 0.7)]


def random_blocks(type_name, rows, inputs, size, seed=0):
    """Random bytes, of which those are kept whose weights have a deviation of about `size`."""
    blocks, count = (
        _blocks_of_size(type_name, size),
        rows * inputs // BLOCK_TYPES[type_name].weights,
    )
    choices = np.random.PCG64(seed).random_raw(count) % len(blocks)
    return blocks[choices.astype(int)].reshape(rows, -1)


def of_type(type_name):
    """For `gguf_export.write`. Blocks are random, since only llama.cpp can make most of them."""

    def encode(name, values):
        if type_name not in BLOCK_TYPES:
            return gguf_export.encoded(values, type_name)
        seed = zlib.crc32(name.encode())
        *rows, inputs = values.shape
        blocks = random_blocks(type_name, math.prod(rows), inputs, 1 / 12, seed)
        return blocks.reshape(*rows, -1), type_name

    return encode


def convert(folder, path=None, type_name="F32", edit=None, **writer_options):
    path = path or folder.with_suffix(".gguf")
    gguf_export.write(folder, path, of_type(type_name), edit, **writer_options)
    return path


def write_quantised(folder, type_name, **changes):
    return convert(write_model(folder, **changes | WHOLE_SPANS), type_name=type_name)


def setting(values):
    """An edit for `convert`. None removes a key."""

    def edit(writer):
        for key, value in values.items():
            writer.kv_data[0].pop(key, None)
            if value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    return edit


def contents_of(path):
    """The keys, and the tensors as f32."""
    header = read_header(WeightFile.at(path))
    tensors = stored_tensors(path.name, header)
    return header.metadata, {name: tensor.read_f32() for name, tensor in tensors.items()}


def write_gguf(path, keys, tensors):
    """A key that is None is left out. A tensor is an array, or its bytes and its type."""
    writer = gguf.GGUFWriter(path, keys["general.architecture"])
    for key, value in keys.items():
        if value is not None and key != "general.architecture":
            is_count = type(value) is int and value >= 0  # llama.cpp wants those unsigned
            kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        data, type_name = tensor if isinstance(tensor, tuple) else (tensor, None)
        raw_dtype = type_name and gguf.GGMLQuantizationType[type_name]
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=raw_dtype)
    gguf_export.finish(writer)
    return path
