"""GGUF's block types against the `gguf` package, and what `int4` makes with them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.gguf_files import (
    WHOLE_SPANS,
    dequantised,
    random_blocks,
    random_bytes,
    write_quantised,
)
from support.tiny import load, write_model

from draftline.backends.native import _kernels
from draftline.checkpoint.tensors import BLOCK_TYPES

OUTPUTS, INPUTS = 75, 768


def matrix_of(rows, format, instruction_set, dtype=_kernels.Dtype.BLOCKS):
    matrix = _kernels.Matrix(_kernels.Arena(), instruction_set, format, OUTPUTS, INPUTS)
    matrix.fill(0, rows.view(np.uint8), dtype)
    return matrix


@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_any_bytes_unpack_to_the_files_own_values(type_name, instruction_set):
    weights, nbytes = BLOCK_TYPES[type_name]
    rows = random_bytes(1, OUTPUTS, INPUTS // weights * nbytes)
    rows[0], rows[1], rows[2] = 0, 1, 0x7B
    expected = dequantised(rows, type_name)
    found, is_finite = matrix_of(rows, type_name, instruction_set).read(), np.isfinite(expected)
    assert is_finite.mean() > 0.9
    assert_array_equal(found[is_finite], expected[is_finite])
    assert not np.isfinite(found[~is_finite]).any()


@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_products_differ_only_by_the_rounding_of_inputs(type_name, instruction_set):
    rows = random_blocks(type_name, OUTPUTS, INPUTS, 1)
    linear = _kernels.Linear([matrix_of(rows, type_name, instruction_set)], [])
    project = _kernels.Projection(linear, instruction_set, _kernels.Pool(2))
    inputs = np.random.default_rng(0).normal(size=(19, INPUTS)).astype(np.float32)
    inputs[0], inputs[1] = 1, -1  # the largest sums
    expected = inputs @ dequantised(rows, type_name).T
    assert (project(inputs) - expected).std() < 0.012 * expected[2:].std()


@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_memory_is_the_files_size(type_name):
    weights, nbytes = BLOCK_TYPES[type_name]
    assert _kernels.Matrix.bytes_for(type_name, 2048, 2048) < 1.02 * 2048**2 / weights * nbytes


@pytest.mark.parametrize(
    ("format", "levels"), [("Q4_K", 16), ("Q5_K", 32), ("Q5_1", 32), ("Q5_0", 32), ("Q6_K", 64)]
)
def test_the_search_beats_even_steps_over_each_blocks_range(format, levels, instruction_set):
    weights = np.random.default_rng(0).standard_t(6, (OUTPUTS, INPUTS)).astype(np.float32) / 50
    blocks = weights.reshape(-1, 32)
    low, high = blocks.min(axis=1, keepdims=True), blocks.max(axis=1, keepdims=True)
    if format == "Q5_0":
        low, high = -np.maximum(-low, high), np.maximum(-low, high)
    step = (high - low) / (levels - 1)
    nearest = low + ((blocks - low) / step).round() * step
    found = matrix_of(weights, format, instruction_set, _kernels.Dtype.F32).read()
    assert (found - weights).std() < 0.98 * (nearest - blocks).std()


def test_int4_spends_its_bits_as_documented(tmp_path):
    def formats(**changes):
        layout = load(write_model(tmp_path, **changes), "int4").layout
        return " ".join(segment.format for segment in layout.segments())

    layer = {"num_hidden_layers": 1}
    assert formats(**layer, **WHOLE_SPANS) == "Q4_K Q5_K Q4_K Q4_K Q5_K Q6_K Q4_K"
    assert formats(**layer) == "Q5_0 Q5_1 Q5_0 Q5_0 Q5_1 w8a8 Q5_0"


def test_a_quantised_draft_keeps_its_own_values(tmp_path):
    model = load(write_quantised(tmp_path / "model", "Q3_K"), "int8")
    assert {segment.format for segment in model.layout.segments()} == {"Q3_K"}
