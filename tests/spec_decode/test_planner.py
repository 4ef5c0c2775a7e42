"""The planner against plain decoding and fixed lengths, on a simulated clock."""

import numpy as np
import pytest
from support.simulation import Clock, TableModel, engine_for, run, run_many

from draftline.spec_decode.base import BaseDrafter, BaseSession, Cost
from draftline.spec_decode.drafters.draft_model import ModelDrafter
from draftline.spec_decode.planner.policy import FixedChain

VOCAB, PROMPT = 1500, [0] * 40
MACHINES = {
    "memory-bound": lambda count: max(1 + count / 50, count / 5.5),
    "quantised": lambda count: max(1, 0.3 + count / 3),
    "compute-bound": lambda count: count,
    "flat": lambda count: 1 + count / 200,
}


def peaked(token, share):
    logits = np.full(VOCAB, np.log((1 - share) / (VOCAB - 1)))
    logits[token] = np.log(share)
    return logits


class World:
    """The target counts upwards. The draft's confidence varies, and its token is right with the
    chance `skill(last token, confidence)`."""

    def __init__(
        self,
        machine="memory-bound",
        skill=lambda _, confidence: confidence,
        size=0.05,
        policy=None,
        seed=0,
    ):
        random, self.clock, self.load = np.random.default_rng(seed), Clock(), 1.0
        luck = random.random(VOCAB)
        confidence = random.choice([0.3, 0.6, 0.9, 0.99], VOCAB, p=[0.15, 0.2, 0.25, 0.4])
        self.curve = MACHINES[machine]

        def guess(_, last):
            wrong = luck[last] >= skill(last, confidence[last])
            return peaked((last + 1 + wrong) % VOCAB, confidence[last])

        def timed(cost):
            return lambda count: 0.1 * self.load * cost(count) * random.lognormal(0, 0.05)

        target_cost = timed(lambda count: self.curve(count))
        self.target = TableModel(
            lambda _, last: peaked(last + 1, 0.9), VOCAB, self.clock, target_cost
        )
        draft_cost = timed(lambda count: size * (0.85 + 0.15 * count))
        self.draft = TableModel(guess, VOCAB, self.clock, draft_cost, size)
        self.engine = engine_for(self.target, [ModelDrafter("draft", None, self.draft)], policy)

    def speedup(self, prompt=PROMPT, tokens=600):
        stats = run(self.engine, prompt, max_tokens=tokens).stats
        return 0.1 * self.load * self.curve(1) * stats.tokens_per_second


@pytest.mark.simulation
@pytest.mark.parametrize("machine", MACHINES)
def test_no_slower_than_the_best_fixed_length(machine):
    best = max(World(machine, policy=FixedChain(length)).speedup() for length in range(9))
    assert World(machine).speedup() > 0.97 * best
    if machine != "compute-bound":
        assert World(machine).speedup() > best > 1.3


@pytest.mark.parametrize("machine", MACHINES)
def test_a_confident_but_useless_draft(machine):
    assert World(machine, skill=lambda *_: 0).speedup() > 0.97


def test_a_draft_that_costs_more_than_the_target_never_runs():
    world = World(size=1.4)
    assert world.speedup() > 0.99
    assert not world.draft.passes


class Block(BaseDrafter, BaseSession):
    """A call costs most of a pass. Each position is right with the chance `skill`."""

    name = "block"

    def __init__(self, clock, skill):
        self.clock, self.is_right = clock, np.random.default_rng(0).random(VOCAB) < skill

    def cost(self, target):
        return Cost(depth=15)

    def start(self, context):
        BaseSession.__init__(self, context)
        return self

    def propose(self, nodes):
        self.clock.now += 0.07
        self._expand_by_depth(nodes, 15, self.row_at)

    def row_at(self, depth):
        token = self._tree.token(0) + depth + 1
        return [[(token if self.is_right[token] else 0, 0.9)]]


@pytest.mark.parametrize(("machine", "skill"), [("flat", 0.9), ("memory-bound", 0.9), ("flat", 0)])
def test_a_block_is_paid_for_once(machine, skill):
    def speedup(policy):
        world = World(machine)
        world.engine = engine_for(world.target, [Block(world.clock, skill)], policy)
        return world.speedup()

    assert speedup(None) > 0.95 * max(speedup(FixedChain(length)) for length in (0, 4, 8, 15))


def test_it_backs_off_and_recovers():
    world = World(skill=lambda position, confidence: confidence * (position > 500))
    run(world.engine, PROMPT, max_tokens=1200)
    passes = world.target.passes
    assert np.mean(passes[250:450]) < 1.5
    assert np.mean(passes[-100:]) > 4
    assert len(passes) < 800


def test_it_recovers_in_a_later_request():
    useful = False
    world = World(skill=lambda _, confidence: confidence * useful)
    assert world.speedup() < 1
    useful = True
    assert world.speedup() > 1.8


@pytest.mark.simulation
def test_it_follows_a_change_of_load_and_of_shape():
    """One answer's speed varies by 5% with the luck of its timings, so each step is a mean."""
    worlds = [World(seed=seed) for seed in range(8)]

    def speedup(**changes):
        for world in worlds:
            vars(world).update(changes)
        return np.mean([world.speedup() for world in worlds])

    before = speedup()
    assert speedup(load=3) > 0.95 * before
    assert speedup(curve=MACHINES["compute-bound"]) > 0.93
    assert speedup() > 0.97
    speedup(curve=MACHINES["memory-bound"])
    assert speedup() > 0.9 * before


def test_a_long_prompt_is_prefilled_only_for_an_answer_that_repays_it():
    world = World(size=0.15)
    assert world.speedup([0] * 2000, tokens=8) > 0.9
    assert not world.draft.passes
    assert world.speedup([0] * 2000, tokens=600) > 1.3


def test_the_first_pass_is_the_prompt_and_none_is_for_calibration():
    world = World()
    stats = run(world.engine, PROMPT, max_tokens=50).stats
    assert world.target.passes[0] == len(PROMPT)
    assert len(world.target.passes) == 1 + stats.target_passes


@pytest.mark.simulation
@pytest.mark.parametrize("machine", MACHINES)
def test_drafts_shrink_as_load_grows_and_throughput_never_falls(machine):
    def throughput(world, clients, speculate):
        prompts, start = [[token] * 5 for token in range(clients)], world.clock()
        results = run_many(world.engine, prompts, clients, max_tokens=150, speculate=speculate)
        stats = results[0].stats
        return clients * 150 / (world.clock() - start), stats.drafted_tokens / stats.target_passes

    world, gains, drafted = World(machine), [], []
    for clients in (1, 2, 4, 8, 16, 48):
        (plain, _), (rate, size) = (
            throughput(world, clients, speculate) for speculate in (False, True)
        )
        gains.append(rate / plain)
        drafted.append(size)
    assert min(gains) > 0.97
    if machine == "memory-bound":
        assert gains[1] > 1.4
        assert drafted[0] > drafted[1] > drafted[2] > drafted[4]
        assert throughput(world, 1, True)[1] > 0.8 * drafted[0]
