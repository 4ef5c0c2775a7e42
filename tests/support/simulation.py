"""A target and a drafter that are tables, and spend time only on a simulated clock."""

from dataclasses import replace

import numpy as np

from draftline.backends.model import COMMITTED, ModelInfo, Output
from draftline.engine.engine import Engine
from draftline.engine.kv_budget import KvBudget
from draftline.engine.output_processor import OutputProcessor
from draftline.engine.request import Request
from draftline.engine.scheduler import Scheduler
from draftline.engine.streams import as_completed
from draftline.sampling.params import SamplingParams
from draftline.sampling.sampler import Sampler
from draftline.spec_decode.planner.planner import Planner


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

    nbytes = 0

    def restorable(self, length):
        return length

    def fork(self, length):
        other = ListCache()
        other.tokens = self.tokens[:length]
        return other

    def keep(self, path):
        self.tokens += self.paths[path[-1]] if len(path) else ()
        self.paths = []

    def truncate(self, length):
        self.tokens, self.paths = self.tokens[:length], []


class TableModel:
    """`logits_at(length, last token)` gives the logits, and `cost(tokens)` a pass's seconds."""

    def __init__(self, logits_at, vocab_size, clock, cost, size=1.0):
        self.logits_at, self.clock, self.cost, self.passes = logits_at, clock, cost, []
        self.array = np.asarray
        self.info = ModelInfo(vocab_size, 10**6, 1, 1, int(size * 1e9), int(size * 1e9))

    def new_cache(self):
        return ListCache()

    kv_bytes = 0

    def forward(self, batch, hidden_layers=()):
        self.passes.append(sum(len(seq.tokens) for seq in batch))
        self.clock.now += self.cost(self.passes[-1])
        return [self._output(seq) for seq in batch]

    def _output(self, seq):
        cache, first = seq.cache, seq.cache.pending
        for token, parent in zip(seq.tokens, seq.parents, strict=True):
            cache.paths.append((*(() if parent == COMMITTED else cache.paths[parent]), token))
        paths = [cache.paths[first + index] for index in seq.logits_indices]
        logits = [self.logits_at(cache.length + len(path), path[-1]) for path in paths]
        return Output(self.array(np.array(logits, np.float32)), np.empty((0, 0, 0)))


class _NoText:
    def push(self, token):
        return ""

    def rest(self):
        return ""


def with_free_drafts(llm):
    """Its planner, if it has one, sees free drafters and passes that all cost the same. So it
    drafts, and does the same in every run, although a tiny model would not repay that."""
    planner = llm._runtime.engine.policy
    if planner.adaptive:
        planner._clock, observe = Clock(), planner.observe_pass
        planner._target = replace(planner._target, pass_bytes=10**15, parameters=10**15)
        planner.observe_pass = lambda tokens, seconds: observe(tokens, 1000)
    return llm


def engine_for(target, drafters, policy=None):
    policy = policy or Planner(target.info, target.clock)
    return Engine(target, drafters, policy, target.clock)


def run(engine, prompt, sampler=Sampler, **options):
    return run_many(engine, [prompt], 1, sampler, **options)[0]


def run_many(engine, prompts, clients, sampler=Sampler, **options):
    engine.clear_cache()
    fixed = {"prediction": np.zeros(0, np.int32), "eos_ids": (), "context_length": 10**6}
    requests = (
        (
            None,
            Request(
                prompt,
                sampler(SamplingParams(**options), engine.target.info.vocab_size),
                output=OutputProcessor(_NoText(), ()),
                **fixed,
            ),
        )
        for prompt in prompts
    )
    scheduler = Scheduler(engine, KvBudget(engine, 1, None))
    results = [result for _, result in as_completed(scheduler, requests, clients)]
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results
