"""No argument, thread or fork can crash the extension."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from support.tiny import VOCAB, load, write_model

from draftline.backends.model import SequenceInput
from draftline.backends.native import _kernels, backend

NUMBERS = st.lists(
    st.integers(-2, 5) | st.sampled_from([VOCAB, 2**31 - 1, -(2**31), 2**70]), max_size=5
)


@pytest.fixture(scope="module")
def model(target):
    return load(target)


def logits(model, cache=None):
    return model.forward([SequenceInput.chain(cache or model.new_cache(), [1, 2, 3], [2])])[
        0
    ].logits


@given(tokens=NUMBERS, parents=NUMBERS, indices=NUMBERS, layers=NUMBERS, path=NUMBERS)
def test_any_inputs_are_run_or_refused_without_a_trace(
    model, tokens, parents, indices, layers, path
):
    cache = model.new_cache()
    try:
        model.forward([SequenceInput(cache, tokens, parents, indices)], layers)
    except (ValueError, TypeError):
        assert cache.pending == 0
    with suppress(ValueError, TypeError):
        cache.keep(path)
    cache.truncate(0)
    np.testing.assert_array_equal(logits(model, cache), logits(model))


@pytest.mark.parametrize(
    ("tokens", "parents", "indices", "message"),
    [
        ([VOCAB], [-1], [], "vocabulary"),
        ([-1], [-1], [], "vocabulary"),
        ([1], [0], [], "parent"),
        ([1], [-2], [], "parent"),
        ([1, 2], [-1], [], "one parent"),
        ([1], [-1], [1], "logits indices"),
        ([1, 2], [-1, 0], [1, 1], "logits indices"),
    ],
)
def test_bad_sequences(model, tokens, parents, indices, message):
    with pytest.raises(ValueError, match=message):
        model.forward([SequenceInput(model.new_cache(), tokens, parents, indices)])


def test_bad_caches(model, tmp_path):
    cache, other = model.new_cache(), load(write_model(tmp_path, num_hidden_layers=1))
    with pytest.raises(ValueError, match="another model"):
        logits(other, cache)
    with pytest.raises(ValueError, match="in use"):
        model.forward([SequenceInput.chain(cache, [1])] * 2)
    with pytest.raises((ValueError, TypeError)):
        model.forward([SequenceInput.chain(None, [1])])
    model.forward([SequenceInput(cache, [1, 2], [-1, -1], [])])
    for path in ([0, 1], [2], [-1]):
        with pytest.raises(ValueError, match="path"):
            cache.keep(path)
    with pytest.raises(ValueError, match="length"):
        cache.truncate(1)


def test_bad_weights():
    def matrix(outputs, inputs):
        return _kernels.Matrix(_kernels.Arena(), "portable", "Q8_0", outputs, inputs)

    for sides in [(0, 4), (4, -1), (2**30, 4)]:
        with pytest.raises(ValueError, match="sides"):
            matrix(*sides)
    for first, shape in [(0, (17, 16)), (0, (4, 15)), (1, (4, 16)), (16, (1, 16)), (-16, (1, 16))]:
        with pytest.raises(ValueError, match="rows"):
            matrix(16, 4).fill(first, np.zeros(shape, np.uint8), _kernels.Dtype.F32)

    with pytest.raises(ValueError, match="no such weight format"):
        _kernels.Matrix.bytes_for("int3", 4, 4)
    for segments, bias, cause in [
        ([], [], "from 1 to 64"),
        ([matrix(4, 4), matrix(4, 5)], [], "same inputs"),
        ([matrix(4, 4), matrix(2, 4)], [0] * 4, "bias"),
    ]:
        with pytest.raises(ValueError, match=cause):
            _kernels.Linear(segments, bias)

    def linear(outputs, inputs):
        return _kernels.Linear([matrix(outputs, inputs)], [])

    def norm(size):
        return _kernels.Norm([1] * size, 1e-6)

    def model(heads=(1, 1, 4), pairs=2, post_norm=0, inner=4, hidden=4):
        rope = _kernels.Rope([1] * pairs, 1)
        attention = _kernels.Attention(
            linear(12, 4), linear(4, 4), *heads, 1, 0, rope, norm(0), norm(0)
        )
        mlp = _kernels.Mlp(linear(8, 4), linear(hidden, inner), _kernels.Activation.silu)
        mixer, *rest = (_kernels.Block(norm(4), part, norm(post_norm)) for part in (attention, mlp))
        tokens = _kernels.TokenInput(matrix(8, 4), 1)
        output = _kernels.OutputStage(matrix(8, 4))
        spec = _kernels.ModelSpec(tokens, [_kernels.Layer(mixer, rest)], norm(4), output)
        _kernels.Model(spec, "portable", _kernels.Pool(1))

    model()
    for heads in [(2, 1, 4), (1, 0, 4), (1, 1, 6), (1, 1, 2), (-1, -1, 4)]:
        with pytest.raises(ValueError, match="head"):
            model(heads)
    for change, cause in [
        ({"pairs": 3}, "RoPE"),
        ({"post_norm": 1}, "norm"),
        ({"inner": 3}, "MLP"),
        ({"hidden": 5}, "hidden size"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model(**change)
    with pytest.raises(ValueError, match="threads"):
        _kernels.Pool(0)


def test_keys_and_values_beyond_f16_saturate(folder, instruction_set):
    tensors = load_file(folder / "model.safetensors")
    for name in ("k", "v"):
        tensors[f"model.layers.0.self_attn.{name}_proj.weight"] *= 1e6
    save_file(tensors, folder / "model.safetensors")
    assert np.isfinite(logits(load(folder))).all()


def test_passes_from_several_threads(model):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: logits(model), range(200)))
    np.testing.assert_array_equal(results, [logits(model)] * 200)


@pytest.mark.posix
def test_a_forked_child_can_go_on(model):
    expected = logits(model)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child == 0:
        os._exit(0 if np.array_equal(logits(model), expected) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_kernels_that_disagree_with_the_portable_ones_are_passed_over(monkeypatch, caplog):
    usable = _kernels.instruction_sets()
    assert all(map(_kernels.agrees_with_portable, usable))
    monkeypatch.delenv("DRAFTLINE_KERNELS", raising=False)
    monkeypatch.setattr(_kernels, "agrees_with_portable", lambda name: False)
    monkeypatch.setattr(backend, "_works", backend._works.__wrapped__)
    assert backend.NativeBackend(1).instruction_set == "portable"
    assert caplog.text.count("wrong results") == len(usable) - 1


@given(parents=NUMBERS, bands=NUMBERS)
def test_any_bands_are_run_or_refused(model, parents, bands):
    cache = model.new_cache()
    model.without([2, 3]).forward([SequenceInput(cache, [1, 2, 3], [-1, 0, 0], [])])
    try:
        rows, bands = range(len(parents)), np.array(bands, np.int32)
        model.forward([SequenceInput(cache, [1] * len(parents), parents, rows, bands=bands)])
    except (ValueError, TypeError, OverflowError):
        assert cache.pending == 3
    cache.truncate(0)
    np.testing.assert_array_equal(logits(model, cache), logits(model))


def test_bad_hidden_states_and_blocks(model):
    with pytest.raises(ValueError, match="for heads"):
        model.forward(
            [SequenceInput(model.new_cache(), [1], [-1], [], np.zeros((1, 72), np.float32))]
        )
    for blocks in ([-1], [4]):
        with pytest.raises(ValueError, match="no such block"):
            logits(model.without(blocks))
    assert np.isfinite(logits(model.without(range(4)))).all()


@pytest.mark.parametrize("tokens", [1, 7, 70])
@pytest.mark.parametrize("bands", [None, np.array([1, 8], np.int32)])
def test_peaks_are_the_maxima_of_the_bands(model, tokens, bands):
    seq = SequenceInput.chain(model.new_cache(), [3] * tokens, range(tokens))
    (output,) = model.forward([seq._replace(bands=bands)])
    starts = range(0, model.info.vocab_size, _kernels.BAND)
    np.testing.assert_array_equal(output.peaks, np.maximum.reduceat(output.logits, starts, axis=1))
