import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.gguf_files import WHOLE_SPANS
from support.tiny import load, native_logits, write_model

from draftline import UsageError
from draftline.backends.native import weight_cache
from draftline.backends.native.layout import Segment
from draftline.storage import cache_path


@pytest.fixture(autouse=True)
def reads(tmp_path, monkeypatch):
    """The segments that have been read from a model's own files."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(weight_cache, "SMALLEST_ENTRY", 1)
    segments, read = set(), Segment.read
    monkeypatch.setattr(
        Segment, "read", lambda self, *rows: segments.add(self) or read(self, *rows)
    )
    return segments


def logits_of(folder, weights="int4"):
    return native_logits(load(folder, weights), range(20))


def entries():
    return sorted(cache_path("weights").glob("*"), key=os.path.getmtime)


@pytest.mark.parametrize("weights", ["int8", "w8a8", "int4"])
def test_a_second_start_does_not_quantise(weights, tmp_path, reads):
    expected = logits_of(folder := write_model(tmp_path / "model", **WHOLE_SPANS), weights)
    reads.clear()
    assert_array_equal(logits_of(folder, weights), expected)
    assert not reads


def test_floats_are_not_kept(folder):
    logits_of(folder, "stored"), logits_of(folder, "bf16")
    assert not entries()


@pytest.mark.parametrize("damage", ["a bit", "cut short", "empty", "zeros", "another entry"])
def test_a_damaged_entry_is_made_afresh(damage, folder, draft, reads):
    logits_of(draft)
    expected, (other, entry) = logits_of(folder), entries()
    whole = entry.read_bytes()
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 4
    damaged = {"a bit": flipped, "cut short": whole[:-1], "empty": b"", "zeros": bytes(len(whole))}
    entry.write_bytes(damaged.get(damage, other.read_bytes()))
    reads.clear()
    assert_array_equal(logits_of(folder), expected)
    assert reads and entry.read_bytes() == whole


def test_a_model_that_changes_is_quantised_again(folder):
    before, status = logits_of(folder), (folder / "model.safetensors").stat()
    write_model(folder, seed=1)
    os.utime(folder / "model.safetensors", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not np.array_equal(logits_of(folder), before)


def test_the_entry_used_longest_ago_makes_room(tmp_path, monkeypatch):
    first, second, third = (write_model(tmp_path / str(seed), seed=seed) for seed in range(3))
    logits_of(first), logits_of(second)
    kept, dropped = entries()
    os.utime(kept, (1, 1)), os.utime(dropped, (2, 2))
    (abandoned := kept.with_name(".killed.1.partial")).touch(), os.utime(abandoned, (1, 1))
    monkeypatch.setenv("DRAFTLINE_WEIGHT_CACHE_SIZE", str(int(2.5 * kept.stat().st_size)))
    logits_of(first), logits_of(third)
    assert len(entries()) == 2 and kept in entries()


def test_a_limit_of_nothing_and_one_that_is_no_size(folder, monkeypatch):
    monkeypatch.setenv("DRAFTLINE_WEIGHT_CACHE_SIZE", "0")
    logits_of(folder)
    assert not entries()
    monkeypatch.setenv("DRAFTLINE_WEIGHT_CACHE_SIZE", "large")
    with pytest.raises(UsageError, match="DRAFTLINE_WEIGHT_CACHE_SIZE"):
        logits_of(folder)


def test_a_cache_that_cannot_be_written(folder, monkeypatch, caplog):
    expected = logits_of(folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "config.json"))
    assert_array_equal(logits_of(folder), expected)
    assert "not kept" in caplog.text
