"""A target and a drafter that are tables, and spend time only on a simulated clock."""

import numpy as np

from draftline.backends.model import COMMITTED, ModelInfo, Output
from draftline.decoding.options import Options
from draftline.decoding.verifiers import Coupled
from draftline.engine.engine import Engine
from draftline.engine.planning.planner import Planner
from draftline.engine.request import Request
from draftline.llm import collect


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


class ListCache:
    def __init__(self):
        self.tokens, self.paths = [], []

    length = property(lambda self: len(self.tokens))
    pending = property(lambda self: len(self.paths))

    def keep(self, path):
        self.tokens += self.paths[path[-1]] if len(path) else ()
        self.paths = []

    def truncate(self, length):
        self.tokens, self.paths = self.tokens[:length], []


class TableModel:
    """`logits_at(length, last token)` gives the logits, and `cost(rows)` the seconds for a pass."""

    def __init__(self, logits_at, vocab_size, clock, cost, size=1.0):
        self.logits_at, self.clock, self.cost, self.passes = logits_at, clock, cost, []
        self.array = np.asarray
        self.info = ModelInfo(vocab_size, 10**6, 1, 1, int(size * 1e9), int(size * 1e9))

    def new_cache(self):
        return ListCache()

    def forward(self, batch, hidden_layers=()):
        (rows,) = batch
        cache, first = rows.cache, rows.cache.pending
        for token, parent in zip(rows.tokens, rows.parents, strict=True):
            cache.paths.append((*(() if parent == COMMITTED else cache.paths[parent]), token))
        self.passes.append(len(rows.tokens))
        self.clock.now += self.cost(len(rows.tokens))
        paths = [cache.paths[first + row] for row in rows.wanted]
        logits = [self.logits_at(cache.length + len(path), path[-1]) for path in paths]
        return [Output(self.array(np.array(logits, np.float32)), None)]


class _NoText:
    def push(self, token):
        return ""

    def rest(self):
        return ""


def engine_for(target, drafters, policy=None):
    policy = policy or Planner(target.info, drafters, target.clock)
    return Engine(target, drafters, policy, target.clock)


def run(engine, prompt, verifier=None, **options):
    engine.clear_cache()
    request = Request(
        prompt,
        Options(**options),
        prediction=(),
        verifier=verifier or Coupled(None),
        eos_ids=(),
        context_length=10**6,
        detokenizer=_NoText(),
    )
    return collect(engine.run(request))
