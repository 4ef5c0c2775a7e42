"""The formats of `w8a8` and `int4`, whose spans are rotated."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.matrices import read_back
from support.tiny import load, write_model

from draftline.backends.native import _kernels

FORMATS = ("w4a8", "w5a8", "w6a8", "w8a8")


def matrix_of(weights, format, instruction_set):
    matrix = _kernels.Matrix(_kernels.Arena(), instruction_set, format, *weights.shape)
    matrix.fill(0, weights.view(np.uint8), _kernels.Dtype.F32)
    return matrix


def projection_of(matrix, instruction_set, threads=2):
    stage = _kernels.OutputStage(matrix)
    return _kernels.Readout([], stage, instruction_set, _kernels.Pool(threads))


def heavy_tailed(*shape):
    return np.random.default_rng(shape).standard_t(6, shape).astype(np.float32) / 50


@pytest.mark.parametrize(("format", "levels"), [("w4a8", 16), ("w5a8", 32), ("w6a8", 64)])
def test_the_search_beats_even_steps_over_each_blocks_range(format, levels, instruction_set):
    weights = heavy_tailed(75, 768)
    blocks = weights.reshape(-1, 32)
    low, high = blocks.min(axis=1, keepdims=True), blocks.max(axis=1, keepdims=True)
    step = (high - low) / (levels - 1)
    nearest = low + ((blocks - low) / step).round() * step
    found = read_back(matrix_of(weights, format, instruction_set), 75, 768, instruction_set)
    assert (found - weights).std() < 0.98 * (nearest - blocks).std()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("width", [5, 128, 700])
def test_an_outlier_costs_no_more_than_its_share(format, width, instruction_set):
    matrix, inputs = (
        matrix_of(heavy_tailed(75, width), format, instruction_set),
        heavy_tailed(40, width),
    )
    inputs[::2, 3] = 100
    expected = inputs @ read_back(matrix, 75, width, instruction_set).T
    found = projection_of(matrix, instruction_set)(inputs)
    assert ((found - expected).std(axis=1) < 0.02 * expected.std(axis=1)).all()


@pytest.mark.parametrize("format", FORMATS)
def test_rows_and_threads_change_no_bit(format, instruction_set):
    matrix, inputs = (
        matrix_of(heavy_tailed(170, 700), format, instruction_set),
        heavy_tailed(200, 700),
    )
    alone, crowded = (projection_of(matrix, instruction_set, threads) for threads in (1, 16))
    expected = np.concatenate([alone(row[None]) for row in inputs])
    for rows in (7, 13, 23, 24, 25, 29, 30, 31, 61, 96, 97, 200):
        assert_array_equal(alone(inputs[:rows]), expected[:rows])
        assert_array_equal(crowded(inputs[:rows]), expected[:rows])


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_stay_and_damage_shows(format, instruction_set):
    weights, inputs = heavy_tailed(4, 256), heavy_tailed(4, 256)
    weights[0], weights[1, 200], inputs[0], inputs[1, 7] = 0, np.nan, 0, np.inf
    found = projection_of(matrix_of(weights, format, instruction_set), instruction_set)(inputs)
    assert np.isnan(found[1]).all() and np.isnan(found[:, 1]).all()
    assert not found[0, 2:].any() and not found[2:, 0].any()
    assert np.isfinite(found[2:, 2:]).all()


def test_int4_spends_its_bits_as_documented(tmp_path):
    def formats(**changes):
        layout = load(write_model(tmp_path, num_hidden_layers=1, **changes), "int4").layout
        return " ".join(segment.format for segment in layout.segments())

    assert formats(hidden_size=1024, intermediate_size=1024) == "w4a8 w5a8 w5a8 w4a8 w5a8 w6a8 w4a8"
    assert formats() == "w5a8 w6a8 w5a8 w5a8 w6a8 w6a8 w5a8"
