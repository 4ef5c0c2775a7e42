"""Speculation never changes an answer: the faults that users have met in other engines.

Draft lengths run from 1 to 8, so that each boundary falls on every slot of a draft.
"""

from functools import cache

import pytest
from support.drafters import Oracle
from support.simulation import with_free_drafts
from support.tiny import FORMATS, VOCAB, write_json, write_model

from draftline import LLM

PROMPT = "The quick brown fox, the quick brown dog"
SAMPLING = {
    "greedy": {},
    "seeded": {"temperature": 0.9, "seed": 7},
    "filtered": {"temperature": 1.2, "seed": -3, "top_k": 20, "top_p": 0.9, "min_p": 0.02},
    "penalties": {"frequency_penalty": 0.7, "presence_penalty": -1.5, "repetition_penalty": 1.2},
    "biased": {
        "logit_bias": {5: 4, 9: -100},
        "frequency_penalty": 0.3,
        "temperature": 0.5,
        "seed": 1,
    },
}
POLICIES = [{}, {"draft_tokens": 1}, {"draft_tokens": 4}, {"tree_nodes": 3}, {"tree_nodes": 12}]
LETTERS = dict.fromkeys(range(64, 90), 100)  # a bias that leaves only "a" to "z"

lengths = pytest.mark.parametrize("length", range(1, 9))


def check(folder, length, prompt=PROMPT, wrongs=(None, 0, 1), **options):
    """Compares the oracle, whole and spoiled, with plain decoding. The oracle knows what would
    follow the end, so its drafts run past every stop."""
    oracle = Oracle()
    llm = LLM(folder, draft=oracle, draft_tokens=length)
    options = {"max_tokens": 40, "logprobs": 5} | options
    expected = llm.generate(prompt, speculate=False, **options)
    unstopped = options | {"max_tokens": options["max_tokens"] + 10, "stop": ()}
    oracle.answer = llm.generate(prompt, speculate=False, **unstopped).token_ids
    for oracle.wrong in wrongs:
        assert llm.generate(prompt, **options) == expected
    return expected


def answer_of(llm, sampling):
    return llm.generate(PROMPT, max_tokens=60, logprobs=3, **SAMPLING[sampling])


@cache
def plain_answer(target, weights, sampling):
    return answer_of(LLM(target, draft=None, weights=weights), sampling)


@pytest.mark.parametrize("weights", FORMATS)
@pytest.mark.parametrize("policy", POLICIES, ids=str)
def test_every_drafter_format_and_option(target, draft, weights, policy):
    for drafters in (draft, [draft, "lookup", target]):
        llm = with_free_drafts(LLM(target, draft=drafters, weights=weights, **policy))
        for sampling in SAMPLING:
            result = answer_of(llm, sampling)
            assert result == plain_answer(target, weights, sampling)
            assert result.stats.accepted_tokens


@lengths
@pytest.mark.parametrize("sampling", SAMPLING)
def test_options_and_logprobs_under_an_oracle(target, length, sampling):
    result = check(target, length, wrongs=[None, *range(length)], **SAMPLING[sampling])
    assert all(token.logprob < 0 and len(token.top) == 5 for token in result.logprobs)


def test_logprobs_come_before_the_rules(plain):
    (ruled,) = plain.generate(PROMPT, max_tokens=1, logprobs=3, logit_bias={9: 100}).logprobs
    (free,) = plain.generate(PROMPT, max_tokens=1, logprobs=3).logprobs
    assert ruled.token_id == 9
    assert ruled.top == free.top
    assert ruled.logprob < free.logprob


def test_a_seed_gives_the_same_text_whatever_came_before(target, draft, plain):
    llm, options = LLM(target, draft=draft), {"temperature": 1, "max_tokens": 30}
    expected = plain.generate(PROMPT, seed=7, **options)
    for other in ("something else", PROMPT, PROMPT[:20]):
        assert llm.generate(other, seed=8, **options) != expected
        assert llm.generate(PROMPT, seed=7, **options) == expected


@pytest.mark.parametrize("verifier", ["auto", "coupled", "rejection"])
def test_unseeded_requests_vary(target, draft, verifier):
    llm = LLM(target, draft=draft, draft_tokens=3, verifier=verifier)
    answers = {
        tuple(llm.generate(PROMPT, temperature=1, max_tokens=30).token_ids) for _ in range(20)
    }
    assert len(answers) == 20


@lengths
def test_any_eos_inside_an_accepted_run_ends_the_answer(folder, plain, length):
    answer = plain.generate(PROMPT, max_tokens=20, frequency_penalty=2).token_ids
    assert answer[2] not in answer[:2]
    write_json(folder / "generation_config.json", {"eos_token_id": [VOCAB + 5, answer[2]]})
    llm = LLM(folder, draft=Oracle(answer), draft_tokens=length)
    result = llm.generate(PROMPT, frequency_penalty=2)
    assert (result.token_ids, result.finish_reason) == (answer[:3], "stop")
    assert result.text == plain.generate(PROMPT, max_tokens=2, frequency_penalty=2).text
    assert result.stats.acceptance == 1


@lengths
def test_token_limits(target, length):
    for limit in range(1, 11):
        result = check(target, length, max_tokens=limit)
        assert (len(result.token_ids), result.finish_reason) == (limit, "length")


@lengths
@pytest.mark.parametrize("limit", [3, 5, 30])
def test_a_stop_string_comes_before_the_limit(target, plain, length, limit):
    options = {"logit_bias": LETTERS, "presence_penalty": 2, "frequency_penalty": 2}
    text = plain.generate(PROMPT, max_tokens=9, **options).text
    result = check(target, length, max_tokens=limit, stop=["!", text[1:3]], **options)
    assert (result.text, result.finish_reason) == (text[0], "stop")
    assert len(result.token_ids) == len(result.logprobs) == 3


@lengths
def test_the_end_of_the_context(tmp_path, length):
    result = check(write_model(tmp_path, max_position_embeddings=64), length, list(range(60)))
    assert (len(result.token_ids), result.finish_reason) == (4, "length")


@lengths
def test_rollback_past_a_sliding_window(tmp_path, length):
    folder = write_model(tmp_path, model_type="mistral", sliding_window=8)
    check(folder, length, wrongs=range(length), max_tokens=64)


@lengths
def test_acceptance_counts_only_what_was_verified(target, plain, length):
    oracle = Oracle(plain.generate(PROMPT, max_tokens=60).token_ids)
    llm = LLM(target, draft=oracle, draft_tokens=length)
    stats = llm.generate(PROMPT, max_tokens=1 + 4 * (length + 1)).stats
    assert (stats.acceptance, stats.tokens_per_pass) == (1, length + 1)
    assert stats.accepted_by_position == [4] * length
    oracle.wrong = 0
    stats = llm.generate(PROMPT, max_tokens=30).stats
    assert (stats.acceptance, stats.tokens_per_pass, len(stats.checked_by_position)) == (0, 1, 1)


def test_real_weights(smollm):
    llm = LLM(smollm, draft=[smollm, "lookup"], draft_weights="int4", tree_nodes=6)
    messages = [{"role": "user", "content": "Write 안녕하세요 🌍 three times."}]
    for options in ({}, {"temperature": 0.8, "seed": 1}):
        options |= {"max_tokens": 40, "logprobs": 2}
        result = llm.chat(messages, **options)
        assert result == llm.chat(messages, speculate=False, **options)
        assert result.stats.tokens_per_pass > 1.5
