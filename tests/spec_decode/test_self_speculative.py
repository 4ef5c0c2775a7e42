"""The drafters that work from the target itself: its parts, its copy, and heads on its states."""

import logging

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import heads
from support.recording import as_on_a_gpu
from support.simulation import with_free_drafts
from support.tiny import EOS, load, write_model

from draftline import LLM, ModelError, UsageError
from draftline.backends.model import SequenceInput
from draftline.engine.engine import Engine
from draftline.spec_decode.drafters import skip_search
from draftline.spec_decode.registry import load_drafters

METHODS = ["exit:5", "skip", "self:int4", "eagle1", "eagle3", "medusa"]
PROMPTS = ["one two three " * 8, "abcabcabc", "x", "the quick brown fox"]
LONG = {"max_tokens": 24, "logit_bias": {EOS: -100}}
IDLE = ("layers.3.self_attn.o_proj", "layers.4.mlp.down_proj")


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Later layers change less, as in a real model, and two blocks change nothing."""
    folder = write_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=8, hidden_size=72)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor *= 0 if any(block in name for block in IDLE) else 0.6 ** int(name.split(".")[2])
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def drafts(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in METHODS[3:]}
    for name, folder in folders.items():
        getattr(heads, name)(folder)
    return {name: folders.get(name, name) for name in METHODS}


@pytest.fixture
def trees(monkeypatch):
    """The tokens of every draft, by the text that it follows."""
    seen, draft = {}, Engine._draft

    def spy(self, work, *more):
        draft(self, work, *more)
        for item in work:
            if item.sequence.speculation:
                seen[tuple(item.sequence.request.tokens)] = item.draft.tokens[1:]

    monkeypatch.setattr(Engine, "_draft", spy)
    return seen


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("lookup", [[], ["lookup"]])
@pytest.mark.parametrize("policy", [{}, {"draft_tokens": 3}, {"tree_nodes": 9}])
def test_output_is_plain(method, lookup, policy, deep, drafts, caplog):
    plain, llm = LLM(deep, draft=None), LLM(deep, draft=[drafts[method], *lookup], **policy)
    with_free_drafts(llm)
    for sampling in ({}, {"temperature": 0.9, "seed": 3}):
        options = LONG | sampling | {"logprobs": 2}
        expected = plain.generate_batch(PROMPTS, **options)
        assert llm.generate_batch(PROMPTS, **options) == expected
        again = llm.generate(PROMPTS[0], **options)
        assert again == expected[0] and again.stats.cached_tokens
        assert again.stats.drafted_tokens
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_drafts_after_a_cache_hit_or_a_preemption_are_those_of_a_cold_start(
    method, backend, deep, drafts, trees
):
    llm = LLM(deep, draft=drafts[method], draft_tokens=3, backend=backend)
    result = llm.generate(PROMPTS[0], **LONG)
    cold = dict(trees)
    assert len({tuple(tokens) for tokens in cold.values()}) > 3

    trees.clear()
    assert llm.generate(PROMPTS[0], **LONG).stats.cached_tokens
    assert trees == cold

    trees.clear()
    llm.clear_cache()
    stream, tokens = llm.stream(PROMPTS[0], **LONG), []
    for index, chunk in enumerate(stream):
        tokens += chunk.token_ids
        if index in (1, 3):
            assert llm._runtime.scheduler._preempt_one([])
            if index == 3:  # so that all is prefilled again
                llm.clear_cache()
    assert tokens == result.token_ids
    shared = trees.keys() & cold.keys()
    assert max(map(len, shared)) > len(PROMPTS[0]) + 16
    assert all(trees[text] == cold[text] for text in shared)


@pytest.mark.parametrize("method", METHODS)
def test_on_pytorch_as_on_a_gpu(method, deep, drafts, caplog):
    llm = LLM(deep, draft=None, backend="torch", tree_nodes=5)
    expected = llm.generate_batch(PROMPTS[:2], **LONG)
    as_on_a_gpu(llm._runtime.engine.target)
    drafted = llm._runtime.with_drafters(
        load_drafters(drafts[method], llm._runtime.target), llm._runtime.engine.policy
    )
    results = drafted.generate_batch(PROMPTS[:2], **LONG)
    assert results == expected and all(result.stats.drafted_tokens for result in results)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_an_exit_is_the_model_cut_short(backend, deep, tmp_path):
    cut = write_model(tmp_path, num_hidden_layers=5)
    stored = load_file(deep / "model.safetensors")
    kept = {name: stored[name] for name in load_file(cut / "model.safetensors")}
    save_file(kept, cut / "model.safetensors")
    llm = LLM(deep, draft="exit:5", backend=backend)
    logits = [
        model.forward([SequenceInput.chain(model.new_cache(), [5, 6, 7], [2])])[0].logits
        for model in (llm._runtime.engine.drafters[0].model, load(cut))
    ]
    np.testing.assert_allclose(*logits, atol=0 if backend == "native" else 0.02)


@pytest.mark.parametrize("method", METHODS[:3])
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_parts_and_copies_are_often_right(method, backend, deep):
    llm = LLM(deep, draft=method, draft_tokens=2, backend=backend)
    assert llm.generate(PROMPTS[3], **LONG | {"max_tokens": 60}).stats.acceptance > 0.4


@pytest.mark.parametrize("method", METHODS[:2])
def test_parts_share_the_weights_and_the_cache(method, deep):
    llm, plain = LLM(deep, draft=method, draft_tokens=2), LLM(deep, draft=None)
    assert llm._runtime.engine.drafters[0].model.matrices is llm._runtime.engine.target.matrices
    for engine in (llm, plain):
        engine.generate(PROMPTS[3], **LONG)
    assert llm._runtime.scheduler.load.kv_bytes == plain._runtime.scheduler.load.kv_bytes


def test_the_search_finds_idle_blocks_and_is_remembered(deep, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    found = LLM(deep, draft="skip")._runtime.engine.drafters[0].model._skipped
    assert {6, 9} <= set(found) and 0 not in found
    (stored,) = (tmp_path / "draftline/skip").iterdir()
    with monkeypatch.context() as patch:
        patch.delattr(skip_search, "_search")
        assert LLM(deep, draft="skip")._runtime.engine.drafters[0].model._skipped == found
    stored.write_text('{"format_version": 1, "blocks": [99]}')
    assert LLM(deep, draft="skip")._runtime.engine.drafters[0].model._skipped == found


def test_the_int4_copy_of_a_loaded_model(tmp_path):
    from transformers import AutoModelForCausalLM

    folder = write_model(tmp_path, hidden_size=96, intermediate_size=128)
    module = AutoModelForCausalLM.from_pretrained(folder)
    llm = LLM(module, draft="self:int4", draft_tokens=2)
    result = llm.generate(PROMPTS[3], **LONG)
    assert result == llm.generate(PROMPTS[3], speculate=False, **LONG)
    assert result.stats.acceptance > 0.4
    assert (
        llm._runtime.engine.drafters[0].model.info.pass_bytes
        < llm._runtime.engine.target.info.pass_bytes / 2
    )


@pytest.mark.parametrize("entry", ["exit:0", "exit:2", "exit:", "exit:-1", "exit:two", "self:int3"])
def test_bad_names(entry, target):
    with pytest.raises(UsageError, match=r"from 1 to 1|self:int4"):
        LLM(target, draft=entry)


def test_a_model_with_a_cache_of_its_own_cannot_skip(target):
    from transformers import AutoTokenizer, BloomConfig, BloomForCausalLM

    module = BloomForCausalLM(BloomConfig(vocab_size=258, hidden_size=16, n_layer=2, n_head=2))
    with pytest.raises(ModelError, match="cannot draft with part of itself"):
        LLM(module, tokenizer=AutoTokenizer.from_pretrained(target), draft="exit:1")
