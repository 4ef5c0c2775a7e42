"""Whole sequences follow the target's exact distribution, whatever is drafted."""

import itertools
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from scipy import stats
from support.simulation import Clock, TableModel, engine_for, run

from draftline import Pick
from draftline.sampling.params import SamplingParams
from draftline.sampling.rejection import Draw, RejectionSampler
from draftline.sampling.sampler import Sampler
from draftline.spec_decode.drafters.draft_model import ModelDrafter
from draftline.spec_decode.drafters.user import UserDrafter
from draftline.spec_decode.planner.policy import FixedChain, FixedTree

VOCAB, TOP_K, LENGTH, SAMPLES = 16, 4, 4, 4000
SIGNIFICANCE = 0.001

_random = np.random.default_rng(0)
TARGET = _random.normal(size=(VOCAB, VOCAB))  # by the last token
DRAFTS = TARGET + _random.normal(size=(2, VOCAB, VOCAB)) * 0.7


def chances_after(token):
    weights = np.exp(TARGET[token]) * (TARGET[token] >= np.sort(TARGET[token])[-TOP_K])
    return {token: weights[token] / weights.sum() for token in np.flatnonzero(weights).tolist()}


def exact_chances():
    probabilities = {(0,): 1.0}
    for _ in range(LENGTH):
        probabilities = {
            (*text, token): chance * step
            for text, chance in probabilities.items()
            for token, step in chances_after(text[-1]).items()
        }
    return {text[1:]: chance for text, chance in probabilities.items()}


class Picker:
    """Picks the two best tokens of a draft table, which often repeat a drawn one."""

    def start(self, context):
        self.last = context.prompt[-1]
        return self

    def propose(self, paths):
        rows = [DRAFTS[0][(self.last, *path)[-1]] for path in paths]
        return [[Pick(token, 0.3) for token in row.argsort()[-2:]] for row in rows]

    def commit(self, tokens):
        self.last = tokens[-1]


def sample(verifiers, policy=None, mixed=False, array=np.asarray):
    """The p-value of the sampled sequences against their exact probabilities."""
    clock = Clock()
    target = TableModel(lambda _, last: TARGET[last], VOCAB, clock, lambda count: max(1, count / 7))
    drafters = [
        ModelDrafter(
            "", None, TableModel(lambda _, t, d=d: d[t], VOCAB, clock, lambda _: 0.02, 0.02)
        )
        for d in DRAFTS[: 1 + mixed]
    ]
    target.array = drafters[0].model.array = array
    engine = engine_for(
        target, [*drafters, UserDrafter(Picker(), None)] if mixed else drafters, policy
    )
    results = [
        run(engine, [0], verifier, max_tokens=LENGTH, temperature=1, top_k=TOP_K)
        for verifier in itertools.islice(verifiers, SAMPLES)
    ]
    counts, exact = Counter(tuple(result.token_ids) for result in results), exact_chances()
    assert counts.keys() <= exact.keys()
    common = [text for text in exact if exact[text] * SAMPLES >= 5]
    seen, expected = (
        [counts[sequence] for sequence in common],
        [exact[sequence] * SAMPLES for sequence in common],
    )
    rare = [SAMPLES - sum(seen)], [SAMPLES - sum(expected)]
    accepted = sum(result.stats.accepted_tokens for result in results)
    assert SAMPLES / 2 < accepted < sum(result.stats.drafted_tokens for result in results)
    return stats.chisquare(seen + rare[0], expected + rare[1]).pvalue


def rejection(kind=RejectionSampler):
    return itertools.repeat(partial(kind, random=np.random.default_rng(1)))


def test_rejection_on_a_chain():
    assert sample(rejection(), FixedChain(2)) > SIGNIFICANCE


@pytest.mark.simulation
@pytest.mark.parametrize("policy", [FixedTree(5), None], ids=["fixed", "planner"])
def test_rejection_on_trees_of_drawn_and_picked_tokens(policy):
    assert sample(rejection(), policy, mixed=True) > SIGNIFICANCE


@pytest.mark.simulation
def test_rejection_on_tensors_with_one_drafter_on_the_host():
    assert sample(rejection(), FixedTree(5), mixed=True, array=torch.from_numpy) > SIGNIFICANCE


@pytest.mark.simulation
def test_coupled_on_planned_trees():
    verifiers = (partial(Sampler, seed=seed) for seed in itertools.count())
    assert sample(verifiers, mixed=True) > SIGNIFICANCE


class NoResidual(RejectionSampler):
    """After a rejection it samples the target, and not the residual."""

    def _test(self, target, draws):
        for token, draft in draws:
            if self._random.random() * draft[token] < target[token]:
                return token
        return super()._test(target, [])


class RatioTestOnPicks(RejectionSampler):
    def _test(self, target, draws):
        return super()._test(target, [Draw(int(draft.argmax()), draft) for _, draft in draws])


class DropsUnlikelyDraws(RejectionSampler):
    def _test(self, target, draws):
        return super()._test(target, [draw for draw in draws if draw.draft[draw.token] > 0.25])


@pytest.mark.simulation
@pytest.mark.parametrize("biased", [NoResidual, RatioTestOnPicks, DropsUnlikelyDraws])
def test_the_same_test_fails_for_a_biased_verifier(biased):
    assert sample(rejection(biased), FixedChain(2)) < SIGNIFICANCE**2


class LooksAtTheDraws(FixedChain):
    """It leaves out the first drafted token if it dislikes the token that was drawn after it."""

    def draft(self, batch, tokens):
        super().draft(batch, tokens)
        return [2 * (len(tree.probabilities()) < 2 or tree.token(2) % 2) for tree in trees(batch)]


def trees(batch):
    return [speculation.tree for speculation in batch]


@pytest.mark.simulation
def test_rejection_is_exact_whatever_a_policy_does_with_the_draws():
    assert sample(rejection(), LooksAtTheDraws(2)) > SIGNIFICANCE


def test_draft_09_and_target_06_is_accepted_two_times_in_three():
    sampler = RejectionSampler(SamplingParams(temperature=1), 2, random=np.random.default_rng(0))
    target, draws = np.array([0.6, 0.4]), [Draw(0, np.array([0.9, 0.1]))]
    accepted = sum(sampler._test(target, draws) == 0 for _ in range(6000))
    assert stats.binomtest(accepted, 6000, 2 / 3).pvalue > SIGNIFICANCE
