"""Prefix reuse over recurrent layers, which can go back only to a snapshot."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.families import CASES
from support.tiny import EOS, VOCAB, edit_json, load, native_logits, write_family

from draftline import LLM
from draftline.backends.model import SequenceInput, prefill

TOKENS = np.random.default_rng(0).integers(VOCAB - 2, size=300).tolist()
OPTIONS = {"max_tokens": 20, "logprobs": 2, "logit_bias": {EOS: -100}}


@pytest.fixture(params=["qwen3.5", "lfm2"])
def hybrid(request, tmp_path):
    return write_family(tmp_path / "model", CASES[request.param])


def test_a_cache_goes_back_to_its_snapshots_and_into_the_last_path(hybrid):
    model = load(hybrid)
    cache, expected = model.new_cache(), native_logits(model, TOKENS[:101])
    for end in range(10, 101, 10):
        prefill(cache, model, TOKENS[end - 10 : end])
        if end in (20, 40, 60, 70):
            cache.snapshot()
    for length, restored in {19: 0, 20: 20, 50: 20, 69: 60, 89: 70, 93: 93, 100: 100}.items():
        other = cache.fork(length)
        assert cache.restorable(length) == other.length == restored
        (output,) = model.forward([SequenceInput.chain(other, [TOKENS[restored]], [0])])
        assert_array_equal(output.logits[0], expected[restored])
    assert model.kv_bytes >= cache.nbytes > 0
    del cache, other
    gc.collect()
    assert model.kv_bytes == 0


@pytest.mark.parametrize("kept", [0, 20, 49, 50])
@pytest.mark.parametrize("further", [0, 3])
def test_a_long_chain_is_taken_up_only_if_all_of_it_is_kept(hybrid, kept, further):
    model = load(hybrid)
    cache, expected = model.new_cache(), native_logits(model, TOKENS[:120])
    prefill(cache, model, TOKENS[:40])
    model.forward([SequenceInput.chain(cache, TOKENS[40:90])])
    if further:  # a branch from the token before the last one kept, which makes the path as long
        parents = [kept - 2 if kept else -1, 50, 51]
        model.forward([SequenceInput(cache, [TOKENS[39 + max(kept, 1)], 1, 2], parents, [])])
    cache.keep([*range(kept - 1), 50] if further and kept else range(kept))
    for other in (cache.fork(40 + kept), cache.fork(40 + max(kept - 1, 0)), cache):
        for position in (other.length, other.length + 1):
            (output,) = model.forward([SequenceInput.chain(other, [TOKENS[position]], [0])])
            other.keep([0])
            assert_array_equal(output.logits[0], expected[position])


def test_a_chat_prefills_only_its_last_turn_again(hybrid):
    """As in Qwen's, an answer begins otherwise than it does in the history."""
    template = (
        "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}<s>assistant:<think>"
    )
    edit_json(hybrid / "tokenizer_config.json", chat_template=template)
    llm, plain = LLM(hybrid, draft=hybrid, draft_tokens=3), LLM(hybrid, draft=None)
    messages, last_prompt = [], 0
    for turn in range(4):
        messages.append({"role": "user", "content": f"Question {turn}. " * 6})
        plain.clear_cache()
        result = llm.chat(messages, **OPTIONS)
        assert result == plain.chat(messages, **OPTIONS)
        assert result.stats.cached_tokens == max(last_prompt - 16, 0)
        messages.append({"role": "assistant", "content": "An answer."})
        last_prompt = result.stats.prompt_tokens


def test_a_text_that_goes_on_is_not_prefilled_again(hybrid):
    llm = LLM(hybrid, draft=hybrid, draft_tokens=3)
    answer = llm.generate(TOKENS[:50], **OPTIONS).token_ids
    assert llm.generate([*TOKENS[:50], *answer, 1, 2], **OPTIONS).stats.cached_tokens == 69


def test_a_shared_beginning_gets_a_snapshot_once_it_is_seen_twice(hybrid):
    llm = LLM(hybrid, draft=None)
    prompts = [[*TOKENS[:100], first, *TOKENS[200:250]] for first in range(4)]
    cached = [llm.generate(prompt, **OPTIONS).stats.cached_tokens for prompt in prompts]
    assert cached == [0, 0, 64, 64]  # unrelated requests share whole pages


@pytest.mark.parametrize("name", ["advise", "audit", "bench"])
def test_the_commands(name, hybrid, command):
    options = ["--limit=1", "--max-tokens=12", f"--logit-bias={EOS}=-100"]
    options.append("--candidate=exit:1" if name == "advise" else "--draft=exit:1")
    options += {"advise": ["--search-minutes=0.001"], "audit": ["--samples=50"]}.get(name, [])
    status, output, errors = command(name, "--model", hybrid, *options)
    assert not status and output and "failed" not in errors
