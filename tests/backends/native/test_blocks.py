"""GGUF's block types against the `gguf` package."""

from dataclasses import dataclass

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
from draftline.backends.native.layout import segment_of
from draftline.backends.native.packing import pack
from draftline.checkpoint.tensors import BLOCK_TYPES, Tensor

OUTPUTS, INPUTS = 75, 768
HELD_BITS = {"IQ3_S": 4.32, "IQ3_XXS": 4.32, "NVFP4": 5, "TQ1_0": 2.63, "TQ2_0": 2.63, "Q1_0": 4.5}
HELD_BITS |= {name: 3.57 for name in BLOCK_TYPES if name.startswith(("IQ1", "IQ2"))}
"""As docs/models.md gives them, for the types that are not held as they are stored."""


@dataclass(frozen=True, eq=False)
class Held(Tensor):
    rows: np.ndarray

    def read(self, first=0, last=None):
        return self.rows[first:last]


def matrix_of(rows, type_name, instruction_set):
    segment = segment_of(Held(type_name, (OUTPUTS, INPUTS), rows), "stored")
    return pack("rows", [segment], instruction_set, 1)[segment]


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
def test_memory_is_as_documented(type_name):
    weights, nbytes = BLOCK_TYPES[type_name]
    held = segment_of(Held(type_name, (2048, 2048), None), "stored").nbytes
    assert 8 * held / 2048**2 < 1.02 * HELD_BITS.get(type_name, 8 * nbytes / weights)


def test_a_quantised_draft_keeps_its_own_values(tmp_path):
    model = load(write_quantised(tmp_path / "model", "Q3_K"), "int8")
    assert {segment.format for segment in model.layout.segments()} == {"Q3_K"}
