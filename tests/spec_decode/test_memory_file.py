"""The file in which `learned` keeps its table."""

import gc
import subprocess
import sys
import time

import numpy as np
import pytest
from support.privacy import is_private
from support.tiny import write_model

from draftline import LLM, UsageError
from draftline.spec_decode.drafters import memory_file

PROGRAM = """
import sys
from draftline import LLM
from draftline.spec_decode.drafters import memory_file
memory_file._SAVE_EVERY_SECONDS = 0
llm = LLM(sys.argv[1], draft="learned", draft_tokens=0, memory=sys.argv[2], threads=1)
for number in range(30):
    llm.generate(f"{sys.argv[3]} {number}", max_tokens=5, logit_bias={65: 100})
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "memory.npz"


def answer(model, path, prompt="abc"):
    """In an `LLM` of its own, which then ends."""
    result = LLM(model, draft="learned", draft_tokens=3, memory=path).generate(
        prompt, max_tokens=30
    )
    gc.collect()
    return result


def observations(path):
    with np.load(path) as stored:
        return stored["observations"]


def test_it_teaches_the_next_process_and_only_its_owner_can_read_it(target, path):
    first, again = answer(target, path), answer(target, path)
    assert first == again and again.stats.tokens_per_pass > 2 * first.stats.tokens_per_pass
    assert is_private(path)


def test_it_brings_learned_with_it(target, path):
    assert LLM(target, draft="lookup", memory=path).drafters == ["lookup", "learned"]
    assert LLM(target, memory=path).drafters == ["lookup", "learned"]
    with pytest.raises(UsageError, match="the draft is none"):
        LLM(target, draft=None, memory=path)


def test_processes_that_share_it_lose_nothing_and_repeat_nothing(target, path):
    processes = [
        subprocess.Popen([sys.executable, "-c", PROGRAM, target, path, name]) for name in "abc"
    ]
    assert [process.wait(120) for process in processes] == [0, 0, 0]
    _, counts = np.unique(observations(path)["prompt"], return_counts=True)
    assert counts.tolist() == [4] * 90


def test_it_is_saved_while_the_model_lives(target, path, monkeypatch):
    monkeypatch.setattr(memory_file, "_SAVE_EVERY_SECONDS", 0)
    llm, deadline = LLM(target, draft_tokens=1, memory=path), time.monotonic() + 30
    llm.generate("abc", max_tokens=9)
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert len(observations(path))


def test_a_write_that_fails_leaves_it_whole(target, path, monkeypatch, caplog):
    answer(target, path)
    stored = path.read_bytes()

    def full(file, **arrays):
        file.write(b"PK")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez", full)
    answer(target, path, "other")
    assert path.read_bytes() == stored and "has not been saved" in caplog.text
    assert not list(path.parent.glob(".*.partial"))


@pytest.mark.posix
def test_a_link_to_it_stays_a_link(target, path):
    (link := path.with_name("link")).symlink_to(path)
    answer(target, link)
    assert link.is_symlink() and len(observations(path))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_text("my notes"), "not a memory file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-99]), "damaged"),
        (lambda path: np.savez(path, weights=np.zeros(3)), "not a memory file"),
        (lambda path: np.savez(path, format_version=2), "a later draftline"),
    ],
)
def test_another_file_is_refused_and_left_alone(target, path, spoil, cause):
    answer(target, path)
    spoil(path)
    stored = path.read_bytes()
    with pytest.raises(UsageError, match=cause):
        answer(target, path)
    assert path.read_bytes() == stored


def test_it_is_tied_to_the_weights_in_any_format(target, path, tmp_path):
    answer(target, path)
    assert LLM(write_model(tmp_path / "copy"), weights="int8", memory=path).drafters
    with pytest.raises(UsageError, match="learned from other weights"):
        answer(write_model(tmp_path / "other", seed=9), path)


@pytest.mark.parametrize(
    ("memory", "cause"),
    [
        (".", "not a plain file"),
        ("/no/such/folder/m", "cannot write in"),
        ("", "path"),
        (3, "path"),
    ],
)
def test_a_place_that_cannot_hold_it(target, memory, cause):
    with pytest.raises(UsageError, match=cause):
        LLM(target, memory=memory)


def test_a_measurement_needs_one_that_exists(command, target, path):
    status, _, errors = command("bench", "-m", target, "--memory", path)
    assert status and "there is no memory file" in errors
