"""Stored answers and caches belong to the weights that were really read."""

import os

import pytest
from support.tiny import write_model

from draftline import LLM, ModelError, UsageError
from draftline import runtime as runtime_module
from draftline.checkpoint import identity
from draftline.checkpoint.registry import open_checkpoint

WEIGHTS = "model.safetensors"


def change_an_unsampled_byte(folder):
    before = open_checkpoint(folder).weights_digest(sampled=True)
    data = bytearray((folder / WEIGHTS).read_bytes())
    data[-4] ^= 1
    (folder / WEIGHTS).write_bytes(data)
    assert open_checkpoint(folder).weights_digest(sampled=True) == before


def test_a_change_to_any_weight_is_noticed(command, tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_SMALLEST_CACHED", 0)
    model = write_model(tmp_path / "model", intermediate_size=512)
    (tmp_path / "in.txt").write_text("a few words")
    job = "batch", tmp_path / "in.txt", "-o", tmp_path / "out.jsonl", "-m", model, "--max-tokens=4"
    assert command(*job)[0] == command(*job)[0] == 0
    LLM(model, memory=tmp_path / "memory").generate("a", max_tokens=8)
    change_an_unsampled_byte(model)
    assert "another model" in command(*job)[2]
    with pytest.raises(UsageError, match="other weights"):
        LLM(model, memory=tmp_path / "memory")


def test_weights_are_not_read_from_a_file_that_took_their_place(tmp_path):
    checkpoint = open_checkpoint(write_model(tmp_path / "model"))
    tensor = checkpoint.tensors().left["lm_head.weight"]
    os.replace(write_model(tmp_path / "next", seed=1) / WEIGHTS, tmp_path / "model" / WEIGHTS)
    for read in (tensor.read, checkpoint.weights_digest):
        with pytest.raises(ModelError, match="changed while"):
            read()


def test_a_checkpoint_that_arrives_while_the_draft_loads_gets_no_old_pages(tmp_path, monkeypatch):
    model, following = write_model(tmp_path / "model"), write_model(tmp_path / "next", seed=1)

    def answer(**arguments):
        llm = LLM(model, draft=None, **arguments)
        result = llm.generate("ab" * 150, max_tokens=8, logprobs=0)
        if store := llm._runtime.engine.caches.prefixes.store:
            store._writer.shutdown()
        return result

    def load_drafters(*_, **__):
        os.replace(following / WEIGHTS, model / WEIGHTS)
        return []

    with monkeypatch.context() as patch:
        patch.setattr(runtime_module, "load_drafters", load_drafters)
        old = answer(prefix_cache=tmp_path / "prefixes")
    assert any((tmp_path / "prefixes").iterdir())
    assert answer(prefix_cache=tmp_path / "prefixes") == answer() != old
