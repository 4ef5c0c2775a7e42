"""Prefixes that are kept on disk."""

import numpy as np
import pytest
from support.families import CASES
from support.tiny import VOCAB, write_family

from draftline import LLM, UsageError

TOKENS = np.random.default_rng(0).integers(VOCAB, size=700).tolist()
OPTIONS = {"max_tokens": 8, "logprobs": 2}


@pytest.fixture(params=["llama", "qwen3.5", "lfm2"])
def model(request, tmp_path):
    return write_family(tmp_path / "model", CASES[request.param])


def cached(model, prompt=TOKENS[:600], salt="", **arguments):
    """In a new engine, how much of the prompt is found. The answer must be a cold one's."""
    llm = LLM(model, prefix_cache=model.parent / "prefixes", **arguments)
    result = llm.generate(prompt, cache_salt=salt, **OPTIONS)
    llm._runtime.engine.prefix_store._writer.shutdown()
    assert result == LLM(model, weights=arguments.get("weights", "stored")).generate(
        prompt, **OPTIONS
    )
    return result.stats.cached_tokens


def test_a_prefix_survives_a_restart_for_its_own_weights_and_salt(model):
    assert [cached(model), cached(model), cached(model, TOKENS)] == [0, 576, 576]
    assert cached(model, salt="other") == cached(model, weights="int8") == 0
    write_family(model, CASES["llama"], seed=1)
    assert cached(model) == 0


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
    limit = sum(path.stat().st_size for path in folder.iterdir()) * 14 // 9
    (folder / "notes.txt").write_bytes(b"")
    cached(model, TOKENS[:0:-1][:600], prefix_cache_size=limit)
    assert sum(path.stat().st_size for path in folder.iterdir()) <= limit
    assert cached(model) == 5 * 64 and (folder / "notes.txt").exists()


def test_it_is_refused_on_pytorch(target, tmp_path):
    with pytest.raises(UsageError, match="needs the native back end"):
        LLM(target, backend="torch", prefix_cache=tmp_path)
