"""GGUF's block types against the `gguf` package."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.gguf_files import (
    dequantised,
    random_blocks,
    random_bytes,
    write_quantised,
)
from support.matrices import read_back
from support.tiny import load

from draftline.backends.native import _kernels
from draftline.checkpoint.tensors import BLOCK_TYPES

OUTPUTS, INPUTS = 75, 768


def matrix_of(rows, format, instruction_set):
    matrix = _kernels.Matrix(_kernels.Arena(), instruction_set, format, OUTPUTS, INPUTS)
    matrix.fill(0, rows.view(np.uint8), _kernels.Dtype.BLOCKS)
    return matrix


@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_any_bytes_unpack_to_the_files_own_values(type_name, instruction_set):
    weights, nbytes = BLOCK_TYPES[type_name]
    rows = random_bytes(1, OUTPUTS, INPUTS // weights * nbytes)
    rows[0], rows[1], rows[2] = 0, 1, 0x7B
    expected = dequantised(rows, type_name)
    matrix, is_finite = matrix_of(rows, type_name, instruction_set), np.isfinite(expected)
    found = read_back(matrix, OUTPUTS, INPUTS, instruction_set)
    assert is_finite.mean() > 0.9
    assert_array_equal(found[is_finite], expected[is_finite])
    assert not np.isfinite(found[~is_finite]).any()


@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_products_differ_only_by_the_rounding_of_inputs(type_name, instruction_set):
    rows = random_blocks(type_name, OUTPUTS, INPUTS, 1)
    stage = _kernels.OutputStage(matrix_of(rows, type_name, instruction_set))
    project = _kernels.Readout([], stage, instruction_set, _kernels.Pool(2))
    inputs = np.random.default_rng(0).normal(size=(41, INPUTS)).astype(np.float32)
    inputs[0], inputs[1] = 1, -1  # the largest sums
    expected = inputs @ dequantised(rows, type_name).T
    assert (project(inputs) - expected).std() < 0.012 * expected[2:].std()
    assert_array_equal(project(inputs)[:19], project(inputs[:19]))  # wide tiles, and narrow ones


@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_memory_is_the_files_size(type_name):
    weights, nbytes = BLOCK_TYPES[type_name]
    assert _kernels.Matrix.bytes_for(type_name, 2048, 2048) < 1.02 * 2048**2 / weights * nbytes


def test_a_quantised_draft_keeps_its_own_values(tmp_path):
    model = load(write_quantised(tmp_path / "model", "Q3_K"), "int8")
    assert {segment.format for segment in model.layout.segments()} == {"Q3_K"}
