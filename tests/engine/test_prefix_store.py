"""Prefixes that are kept on disk."""

import threading

import numpy as np
import pytest
from support.families import CASES
from support.tiny import VOCAB, write_family

from draftline import LLM, UsageError
from draftline.backends.native import prefix_store
from draftline.backends.native.model import NativeModel

TOKENS = np.random.default_rng(0).integers(VOCAB, size=700).tolist()
OPTIONS = {"max_tokens": 8, "logprobs": 2}


@pytest.fixture(params=["llama", "qwen3.5", "lfm2", "gpt-oss", "mistral-window"])
def model(request, tmp_path):
    return write_family(tmp_path / "model", CASES[request.param])


def cached(model, prompt=TOKENS[:600], salt="", **arguments):
    """In a new engine, how much of the prompt is found. The answer must be a cold one's."""
    llm = LLM(model, prefix_cache=model.parent / "prefixes", **arguments)
    result = llm.generate(prompt, cache_salt=salt, **OPTIONS)
    llm._runtime.engine.caches.prefixes.store._writer.shutdown()
    cold = LLM(model, draft=None, weights=arguments.get("weights", "stored"))
    assert result == cold.generate(prompt, **OPTIONS)
    return result.stats.cached_tokens


def test_a_prefix_survives_a_restart_for_its_own_weights_and_salt(model):
    assert [cached(model), cached(model), cached(model, TOKENS)] == [0, 576, 576]
    assert cached(model, salt="other") == cached(model, weights="int8") == 0
    write_family(model, CASES["llama"], seed=1)
    assert cached(model) == 0


def test_a_text_that_grows_mostly_by_its_answers_is_stored(model):
    llm, text = LLM(model, draft=None, prefix_cache=model.parent / "prefixes"), TOKENS[:10]
    for _ in range(3):
        text = [*text, *llm.generate(text, max_tokens=200, ignore_eos=True).token_ids, 1, 2]
    llm._runtime.engine.caches.prefixes.store._writer.shutdown()
    assert cached(model, text) == 384


def test_a_shared_beginning(model):
    found = [cached(model, [*TOKENS[:400], first, *TOKENS[:200]]) for first in range(3)]
    assert found[0] == 0 and found[2] == 384


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: bytes([data[0] ^ 1]) + data[1:]]
)
def test_a_damaged_file_is_dropped_and_made_again(model, damage, caplog):
    cached(model)
    paths = sorted((model.parent / "prefixes").iterdir(), key=lambda path: path.stat().st_mtime_ns)
    for path in (paths[0], paths[4]):
        whole = path.read_bytes()
        path.write_bytes(damage(whole))
        assert cached(model) < 576 and f"{path} was damaged" in caplog.text
        assert cached(model) == 576


def test_the_folder_is_bounded_and_other_files_stay(tmp_path):
    model, folder = write_family(tmp_path / "model", CASES["llama"]), tmp_path / "prefixes"
    cached(model)
    limit = sum(path.stat().st_size for path in folder.iterdir()) * 29 // 18  # 14.5 pages
    (folder / "notes.txt").write_bytes(b"")
    cached(model, TOKENS[:0:-1][:600], prefix_cache_size=limit)
    assert sum(path.stat().st_size for path in folder.iterdir()) <= limit
    assert cached(model) == 5 * 64 and (folder / "notes.txt").exists()


def test_it_is_refused_on_pytorch(target, tmp_path):
    pytest.importorskip("torch")
    with pytest.raises(UsageError, match="needs the native back end"):
        LLM(target, backend="torch", prefix_cache=tmp_path)


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4-small"])
def test_a_head_drafts_as_before_after_a_restart(family, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    from support.shipped_heads import assistant, qwen_mtp

    model, head = write_family(tmp_path / "model", CASES[family]), tmp_path / "head"
    if family == "qwen3.5":
        qwen_mtp(model, CASES[family])
    else:
        assistant(head, CASES[family])
    forward, runs = NativeModel.forward, []

    def watched(self, batch, *more):
        outputs = forward(self, batch, *more)
        if self.layout.head:
            runs[-1].append((len(batch[0].tokens), outputs[0].logits.tobytes()))
        return outputs

    monkeypatch.setattr(NativeModel, "forward", watched)
    for expected in 0, 576:
        runs.append([])
        assert cached(model, draft=head if head.exists() else "mtp", draft_tokens=2) == expected
    cold, restored = ([logits for _, logits in run if logits] for run in runs)
    assert cold == restored and len(cold) >= 6
    assert sum(count for count, _ in runs[1]) < 130


def test_a_slow_disk_keeps_within_the_budget_and_loses_nothing(tmp_path, monkeypatch):
    model, folder = write_family(tmp_path / "model", CASES["llama"]), tmp_path / "prefixes"
    llm, listings = LLM(model, draft=None, prefix_cache=folder, kv_memory="0.3MB"), []
    store, own_files = llm._runtime.engine.caches.prefixes.store, prefix_store._own_files
    write, finish, allowed = store._write, store.finish_one_write, threading.Semaphore(0)

    def write_when_waited_for(files):
        allowed.acquire(timeout=60)
        write(files)

    def finish_one_write():
        if store._writes:
            allowed.release()
        return finish()

    monkeypatch.setattr(store, "_write", write_when_waited_for)
    monkeypatch.setattr(store, "finish_one_write", finish_one_write)
    monkeypatch.setattr(prefix_store, "_own_files", lambda at: listings.append(at) or own_files(at))
    used = []
    for first in range(200):
        llm.generate([first, *TOKENS[:280]], max_tokens=1)
        used.append(llm._runtime.budget.used)
    while finish_one_write():
        pass
    assert max(used) <= 300_000 and len(listings) == 1
    assert len([*folder.iterdir()]) == 200 * 4
