"""What a step of an MTP head costs beside a pass of its target. The two take turns.

A step is timed as the planner sees it: the drafter's call, the check of its logits, and the choice
of its best tokens. The model may be one of `random_model.py`, given any tokenizer's files.
"""

import argparse
import time
from copy import copy
from statistics import median

import numpy as np
from draftline.spec_decode.guard import GuardedSession

from draftline.backends.model import SequenceInput, prefill
from draftline.runtime import EngineArgs, Runtime
from draftline.sampling.logits import top_probabilities
from draftline.spec_decode.base import EngineContext

CONTEXT, ROUNDS = 256, 30


def seconds_of(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--weights", default="int8")
    arguments = parser.parse_args()
    engine = Runtime.load(
        EngineArgs(model=arguments.model, draft="mtp", weights=arguments.weights)
    ).engine
    target, (drafter,), random = engine.target, engine.drafters, np.random.default_rng(0)
    # As in English, about one token in twelve is outside the frequent ones.
    ends = np.where(random.random(CONTEXT + ROUNDS) < 1 / 12, target.info.vocab_size, 32_768)
    text, cache = (
        random.integers(np.minimum(ends, target.info.vocab_size)).tolist(),
        target.new_cache(),
    )
    (states,) = prefill(cache, target, text, [target.info.layers])
    context = EngineContext(
        prompt=tuple(text[:CONTEXT]),
        prediction=(),
        vocab_size=target.info.vocab_size,
        hidden_states=lambda layer: states,
        target_cache=cache,
    )
    unlimited = copy(drafter)
    unlimited.frequent_bands = None
    subset, whole = GuardedSession(drafter, context), GuardedSession(unlimited, context)

    def step(session, paths):
        return seconds_of(lambda: top_probabilities(np.stack(session.propose(paths)), 1, 4))

    shares = {}
    for token in text[CONTEXT:]:
        unit = seconds_of(lambda: target.forward([SequenceInput.chain(cache, [1], [0])]))
        cache.keep([])
        steps = {
            "the first step": (subset, [()]),
            "three nodes of the next": (subset, [(1,), (2,), (3,)]),
        }
        for name, given in (
            steps | {"the first, with the whole vocabulary": (whole, [()])}
        ).items():
            shares.setdefault(name, []).append(step(*given) / unit)
        for session in (subset, whole):
            session.observe([token])
    print(f"a pass of the target: {1e3 * unit:.0f} ms")
    for name, own in shares.items():
        print(f"{name}: {median(own):.1%}")


if __name__ == "__main__":
    main()
