"""The conditions on which the rejection verifier is exact hold whatever a policy does."""

import numpy as np
import pytest

from draftline.sampling.params import SamplingParams
from draftline.sampling.sampler import Sampler
from draftline.sampling.verifiers import CoupledVerifier, RejectionVerifier
from draftline.spec_decode.draft_sampler import DraftSampler

ONLY_2 = np.array([-99, -99, 0, -99], np.float32)


def draft_sampler(verifier=None):
    verifier = verifier or RejectionVerifier(np.random.default_rng(0))
    return DraftSampler(Sampler(SamplingParams(temperature=1), [0], verifier))


def test_it_draws_only_where_the_whole_path_has_room():
    sampler = draft_sampler()
    paths = [(1, 1, 1), (3,), (), (3, 2)]
    sampled = sampler.sample([ONLY_2] * 4, paths, top_k=2, max_pinned=3)
    assert [result.draw is not None for result in sampled] == [False, True, True, False]
    assert sampler.pinned == {(3,), (3, 2), (2,)}


def test_a_tree_carries_every_draw_and_no_pick():
    sampler = draft_sampler()
    sampler.sample([ONLY_2], [(3,)], top_k=2, max_pinned=2)
    with pytest.raises(AssertionError, match="dropped"):
        sampler.tree(0, [((3,), "a")])
    tree = sampler.tree(0, [((1,), "a"), ((3,), "a"), ((3, 2), "a")])
    assert [[draw.token for draw in draws] for draws in tree.draws] == [[], [], [2], []]


def test_the_coupled_verifier_pins_nothing():
    sampler = draft_sampler(CoupledVerifier(None))
    ((top, draw),) = sampler.sample([ONLY_2], [()], top_k=2, max_pinned=9)
    assert top[0].token == 2 and draw is None and not sampler.pinned
