"""The drafter that learns from the target's logits."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.probe import Probe
from support.serving import Server
from support.tiny import EOS, VOCAB

from draftline import LLM
from draftline._loops import NextTokenTable
from draftline.spec_decode.drafters.learned import LearnedDrafter

GREEDY = {"max_tokens": 30, "logit_bias": {EOS: -100}}


def logits(probabilities):
    row = np.full(VOCAB, -50, np.float32)
    row[list(probabilities)] = np.log(list(probabilities.values()))
    return row


def show(drafter, context, rows, salt=""):
    """The first row is for the root, and a second for the drafted token 9."""
    speculation = Probe(drafter, context, cache_salt=salt).speculation
    speculation.tree.start(context[-1], 1, 1, False)
    speculation.tree.propose(0, 0, [(9, 0.5)])
    speculation.choose(len(rows) - 1)
    speculation.observe([3], np.array(rows, np.float32))
    assert not drafter.failure


def teach(drafter, context, probabilities, salt=""):
    show(drafter, context, [logits(probabilities)], salt)


def guesses(drafter, context, salt=""):
    return Probe(drafter, context, cache_salt=salt).guesses()


def test_it_keeps_the_runners_up_and_rejected_branches():
    show(drafter := LearnedDrafter(), [1, 2], [logits({3: 0.7, 4: 0.3}), logits({5: 1})])
    after = guesses(drafter, [1, 2])
    assert after.keys() == {3, 4} and after[3] / after[4] == pytest.approx(7 / 3, rel=0.01)
    assert guesses(drafter, [8, 9]).keys() == {5}
    assert guesses(drafter, [8, 8]) == {}


def test_a_longer_context_counts_for_more_and_a_shorter_one_stands_in():
    drafter = LearnedDrafter()
    teach(drafter, [1, 2, 3, 4], {10: 1})
    for first in (5, 6):
        teach(drafter, [first, 4], {11: 1})
    exact, unseen = guesses(drafter, [1, 2, 3, 4]), guesses(drafter, [9, 4])
    assert exact[10] > exact[11] > 0 and unseen[11] > unseen[10] > 0


def test_rows_that_are_not_finite_teach_nothing():
    show(drafter := LearnedDrafter(), [1], np.full((2, VOCAB), [[np.nan], [np.inf]]))
    assert drafter.table.count == 0


@given(st.lists(st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=9), st.booleans())))
def test_the_ring_predicts_from_the_latest_of_one_salt_alone(lessons):
    drafter = LearnedDrafter()
    drafter.table = NextTokenTable(4)
    for token, (context, salted) in enumerate(lessons[:VOCAB]):
        teach(drafter, context, {token: 1}, "other" * salted)
    latest = list(enumerate(lessons[:VOCAB]))[-4:]
    for _, (context, _) in latest:
        found = guesses(drafter, context)
        own = {token: before for token, (before, salted) in latest if not salted}
        assert {token for token in own if own[token] == context} <= found.keys()
        assert found.keys() <= {token for token in own if own[token][-1] == context[-1]}
        assert sum(found.values()) < 1


def test_an_earlier_answer_drafts_until_the_cache_is_cleared(target, plain):
    llm = LLM(target, draft="learned", draft_tokens=3)
    first, again = (llm.generate("abc", **GREEDY) for _ in range(2))
    salted = llm.generate("abc", cache_salt="other", **GREEDY)
    llm.clear_cache()
    cleared = llm.generate("abc", **GREEDY)
    assert first == again == salted == cleared == plain.generate("abc", **GREEDY)
    assert again.stats.tokens_per_pass > 2 * first.stats.tokens_per_pass
    assert salted.stats.target_passes == cleared.stats.target_passes == first.stats.target_passes


def test_clearing_keeps_what_other_prompts_taught():
    teach(drafter := LearnedDrafter(), [1, 2], {3: 1})
    drafter.clear_cache()
    assert not guesses(drafter, [1, 2]) and guesses(drafter, [0, 1, 2]).keys() == {3}


def test_a_replay_does_not_teach_the_original():
    teach(drafter := LearnedDrafter(), [1], {2: 1})
    teach(copy := drafter.for_replay(None), [1], {3: 1})
    assert (guesses(drafter, [1]).keys(), guesses(copy, [1]).keys()) == ({2}, {2, 3})


def test_bench_never_drafts_from_an_earlier_answer_to_the_prompt(command, target, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("abc\n" * 3)
    flags = ["-m", target, "--raw", "--draft-tokens=3", "--max-tokens=30", "--draft=learned"]

    def passes(*more):
        runs = json.loads(command("bench", *flags, "--prompts", prompts, "--json", *more)[1])
        return [run["speculative"]["stats"]["target_passes"] for run in runs["prompts"]]

    cold, memory = passes(), tmp_path / "memory"
    llm = LLM(target, draft="learned", draft_tokens=3, memory=memory)
    llm.generate("abc", max_tokens=30)
    llm._runtime.engine.drafters[0].file = None  # which saves it
    stored = memory.read_bytes()
    assert passes("--memory", memory) == cold == cold[:1] * 3
    assert memory.read_bytes() == stored


@pytest.mark.parametrize("asked", [False, True])
def test_a_server_learns_only_if_its_operator_says_so(target, tmp_path, asked):
    memory = tmp_path / "memory"
    with Server(target, "--draft-tokens=3", *["--memory", memory] * asked) as server:
        first, again = (
            server.complete("abc", max_tokens=30, temperature=0).speculation for _ in range(2)
        )
    assert ("learned" in again["by_drafter"]) == asked == memory.exists()
    assert (again["tokens_per_pass"] > first["tokens_per_pass"]) == asked
