"""Prefix reuse over windows and recurrent layers, which can go back only to a snapshot."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.families import CASES
from support.shipped_heads import assistant
from support.tiny import EOS, VOCAB, edit_json, load, native_logits, write_family

from draftline import LLM
from draftline.backends.model import SequenceInput, prefill
from draftline.engine.results import collect

TOKENS = np.random.default_rng(0).integers(VOCAB - 2, size=300).tolist()
OPTIONS = {"max_tokens": 20, "logprobs": 2, "logit_bias": {EOS: -100}}


@pytest.fixture(params=["qwen3.5", "lfm2"])
def hybrid(request, tmp_path):
    return write_family(tmp_path / "model", CASES[request.param])


@pytest.fixture(params=["qwen3.5", "lfm2", "gpt-oss", "mistral-window"])
def forgetful(request, tmp_path):
    return write_family(tmp_path / "model", CASES[request.param])


def test_a_cache_goes_back_into_the_last_path_and_its_forks_stay(forgetful):
    model = load(forgetful)
    cache, expected, forks = model.new_cache(), native_logits(model, TOKENS[:201]), []
    for end in range(10, 201, 10):
        prefill(cache, model, TOKENS[end - 10 : end])
        forks.append(cache.fork(end - end % 7))
    assert [cache.restorable(length) for length in (100, 190, 200)] == [0, 190, 200]
    assert [fork.length for fork in forks] == [end - end % 7 for end in range(10, 201, 10)]
    for fork in (*forks, cache.fork(100)):
        (output,) = model.forward([SequenceInput.chain(fork, [TOKENS[fork.length]], [0])])
        assert_array_equal(output.logits[0], expected[fork.length])
    assert model.kv_bytes >= cache.nbytes > 0
    del cache, fork, forks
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


def test_a_chat_prefills_only_its_last_turn_again(forgetful):
    """As in Qwen's, an answer begins otherwise than it does in the history."""
    template = (
        "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}<s>assistant:<think>"
    )
    edit_json(forgetful / "tokenizer_config.json", chat_template=template)
    llm, plain = LLM(forgetful, draft=forgetful, draft_tokens=3), LLM(forgetful, draft=None)
    messages, last_prompt = [], 0
    for turn in range(4):
        messages.append({"role": "user", "content": f"Question {turn}. " * 6})
        plain.clear_cache()
        result = llm.chat(messages, **OPTIONS | {"max_tokens": 100})
        assert result == plain.chat(messages, **OPTIONS | {"max_tokens": 100})
        assert result.stats.cached_tokens >= last_prompt - len("<think>")
        messages.append({"role": "assistant", "content": "An answer."})
        last_prompt = result.stats.prompt_tokens


def test_a_text_that_goes_on_is_not_prefilled_again(forgetful):
    llm = LLM(forgetful, draft=forgetful, draft_tokens=3)
    answer = llm.generate(TOKENS[:50], **OPTIONS).token_ids
    assert llm.generate([*TOKENS[:50], *answer, 1, 2], **OPTIONS).stats.cached_tokens == 69


def test_a_shared_beginning_gets_a_snapshot_once_it_is_seen_twice(forgetful):
    llm = LLM(forgetful, draft=None)
    prompts = [[*TOKENS[:100], first, *TOKENS[200:250]] for first in range(4)]
    cached = [llm.generate(prompt, **OPTIONS).stats.cached_tokens for prompt in prompts]
    assert cached == [0, 0, 64, 64]  # unrelated requests share whole pages


def test_a_new_conversation_reuses_the_system_message_at_once(forgetful):
    llm, system = LLM(forgetful, draft=None), {"role": "system", "content": "Be brief. " * 20}
    for question, cached in ("Why? " * 40, 0), ("How?", 192):
        messages = [system, {"role": "user", "content": question}]
        assert llm.chat(messages, **OPTIONS).stats.cached_tokens == cached


def test_a_long_conversation_leaves_room_for_another(forgetful):
    llm, options = LLM(forgetful, draft=None), {"max_tokens": 2, "logit_bias": {64: 100}}
    other, messages = [{"role": "user", "content": "Other. " * 30}], []
    llm.chat(other, **options)
    for _ in range(34):
        messages.append({"role": "user", "content": "More."})
        messages.append(llm.chat(messages, **options).message)
    assert llm.chat(other, **options).stats.cached_tokens > 200


def test_a_document_that_a_batch_shares_is_prefilled_once(forgetful):
    prompts = [[*TOKENS[:260], first, *TOKENS[:150]] for first in range(12)]
    results = LLM(forgetful, draft=None).generate_batch(prompts, max_tokens=1)
    assert sum(result.stats.cached_tokens < 240 for result in results) <= 2


def test_memory_stops_growing_if_every_layer_has_a_window(tmp_path):
    changes = {"model_type": "mistral", "sliding_window": 128, "max_position_embeddings": 33_000}
    llm = LLM(write_family(tmp_path, changes), draft=None, kv_memory="0.5MB")
    text, used = (TOKENS * 107)[:32_000], {}

    def note(progress):
        used[progress.processed] = llm._runtime.budget.used

    collect(llm._runtime.stream(text, note, max_tokens=1))
    early = max(nbytes for length, nbytes in used.items() if length < 1000)
    assert 0 < early == max(nbytes for length, nbytes in used.items() if length < 31_900)
    assert max(used) == 32_000 and max(used.values()) <= 500_000


def test_a_model_with_some_windows_holds_about_what_it_needs(tmp_path):
    changes = CASES["gpt-oss"] | {"sliding_window": 128, "max_position_embeddings": 9000}
    llm = LLM(write_family(tmp_path, changes), draft=None)
    llm.generate((TOKENS * 27)[:8000], **OPTIONS)
    assert 1 < llm._runtime.budget.used / ((8000 + 128) * 2 * 16 * 4) < 1.15


def test_an_assistant_keeps_only_the_newest_hidden_state(tmp_path):
    assistant(head := tmp_path / "head", changes := CASES["gemma4-small"])
    target, used = write_family(tmp_path / "model", changes), []
    for draft in None, head:
        (llm := LLM(target, draft=draft, draft_tokens=2)).generate(TOKENS * 3, **OPTIONS)
        used.append(llm._runtime.budget.used)
    assert used[1] - used[0] <= 64 * 72 * 4


@pytest.mark.parametrize("name", ["advise", "audit", "bench"])
def test_the_commands(name, forgetful, command):
    options = ["--limit=1", "--max-tokens=12", f"--logit-bias={EOS}=-100"]
    options.append("--candidate=exit:1" if name == "advise" else "--draft=exit:1")
    options += {"advise": ["--search-minutes=0.001"], "audit": ["--samples=50"]}.get(name, [])
    status, output, errors = command(name, "--model", forgetful, *options)
    assert not status and output and "failed" not in errors
