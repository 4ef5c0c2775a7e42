"""Runs drafters against answers that the target has already given.

The real engine, planner and drafters run, and take real time. The target only looks up its
recorded token and states, and the clock moves on by what its pass would have cost.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from draftline.backends.model import COMMITTED, Cache, Model, Output, SequenceInput, States, prefill
from draftline.bench.pass_costs import PassTimes
from draftline.engine.results import Stats, total
from draftline.engine.streams import as_completed
from draftline.errors import UsageError
from draftline.runtime import Input, Runtime
from draftline.sampling.params import GenerateOptions, SamplingParams
from draftline.spec_decode.base import BaseDrafter, SessionContext, hidden_layers_of
from draftline.spec_decode.drafters.recorder import Recorder
from draftline.spec_decode.planner.policy import FixedChain, Policy


@dataclass(frozen=True)
class Recording:
    prompt: Input
    prompt_length: int
    tokens: list[int]  # of the prompt and the answer
    states: dict[int, States]
    cache: Cache


def record(
    runtime: Runtime,
    prompts: Sequence[Input],
    options: GenerateOptions,
    drafters: Sequence[BaseDrafter],
    on_answer: Callable[[], None],
) -> list[Recording]:
    """One batch. The states that `drafters` need are kept. Sampling must be seeded."""
    layers = sorted({*hidden_layers_of(drafters, runtime.target.model.info).values()})
    found: dict[tuple[int, ...], tuple[list[int], dict[int, States], Cache]] = {}

    def keep(tokens: list[int], context: SessionContext) -> None:
        states = {layer: context.hidden_states(layer) for layer in layers}
        found[context.prompt] = (
            tokens,
            states,
            context.target_cache.fork(context.target_cache.length),
        )

    recorded = runtime.with_drafters([Recorder(layers, keep)], FixedChain(0))
    requests = [(prompt, recorded.request(prompt, SamplingParams(**options))) for prompt in prompts]
    with closing(as_completed(recorded.scheduler, requests, 16)) as results:
        for _, result in results:
            if isinstance(result, Exception):
                raise result
            on_answer()
    recordings = [
        Recording(prompt, len(request.prompt), *found[request.prompt])
        for prompt, request in requests
        if request.prompt in found
    ]
    if not recordings:
        raise UsageError("every answer ends at its first token, so there is nothing to draft")
    return recordings


class _Clock:
    def __init__(self) -> None:
        self._offset = 0.0

    def __call__(self) -> float:
        return time.perf_counter() + self._offset

    @contextmanager
    def taking(self, seconds: float) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._offset += seconds - (time.perf_counter() - start)


class _Positions:
    """A cache that knows only where each token lies in the text."""

    nbytes = 0

    def __init__(self) -> None:
        self.length, self.positions, self.on_text = 0, list[int](), list[bool]()
        self.real: Cache | None = None  # for a drafter that shares the target's

    @property
    def pending(self) -> int:
        return self.real.pending if self.real else len(self.positions)

    def keep(self, path: Sequence[int]) -> None:
        self.truncate(self.length + len(path))

    def truncate(self, length: int) -> None:
        self.length, self.positions, self.on_text, self.real = length, [], [], None


class _RecordedTarget:
    kv_bytes = 0
    recording: Recording

    def __init__(self, real: Model, times: PassTimes) -> None:
        self.info, self.free_memory = (
            replace(real.info, state_bytes=0, windows=()),
            real.free_memory,
        )
        self._real, self._last = real, list[tuple[Recording, Cache]]()
        self.clock, self._times = _Clock(), times
        self.passes = Counter[int]()  # while decoding, by tokens in the pass

    def new_cache(self) -> _Positions:
        return _Positions()

    def real_cache(self, length: int) -> Cache:
        """Of the recording's first tokens. A recurrent state is computed on from the last one."""
        recording = self.recording
        earlier = [cache for owner, cache in self._last if owner is recording]
        sources = [cache.fork(min(length, cache.length)) for cache in (recording.cache, *earlier)]
        cache = max(sources, key=lambda source: source.length)
        prefill(cache, self._real, recording.tokens[cache.length : length])
        self._last = [(recording, cache)]
        return cache

    def forward(
        self, batch: Sequence[SequenceInput], hidden_layers: Sequence[int] = ()
    ) -> list[Output]:
        (seq,), recording = batch, self.recording
        cache = cast(_Positions, seq.cache)
        self.passes[len(seq.tokens)] += cache.length >= recording.prompt_length
        with self.clock.taking(self._times.of(len(seq.tokens))):
            for token, parent in zip(seq.tokens, seq.parents, strict=True):
                position = cache.length if parent == COMMITTED else cache.positions[parent] + 1
                follows = parent == COMMITTED or cache.on_text[parent]
                cache.positions.append(position)
                cache.on_text.append(follows and token in recording.tokens[position : position + 1])
            # After a token that leaves the text nothing is known. Verification never gets there.
            at = np.minimum(cache.positions, len(recording.tokens) - 2)
            logits = np.full((len(seq.logits_indices), self.info.vocab_size), np.nan, np.float32)
            for row, index in zip(logits, seq.logits_indices, strict=True):
                if cache.on_text[index]:
                    row[:], row[recording.tokens[at[index] + 1]] = 0, 1e9
            states = np.array([recording.states[layer][at] for layer in hidden_layers])
            return [Output(logits, states)]


class _OnRecordedCache:
    """Part of the real target, or its assistant, reading the keys and values that were recorded."""

    def __init__(self, part: Model, target: _RecordedTarget) -> None:
        self.info, self._part, self._target = part.info, part, target

    def forward(
        self, batch: Sequence[SequenceInput], *hidden_layers: Sequence[int]
    ) -> list[Output]:
        (seq,) = batch
        cache = cast(_Positions, seq.cache)
        with self._target.clock.taking(0):
            cache.real = cache.real or self._target.real_cache(cache.length)
        return self._part.forward([seq._replace(cache=cache.real)], *hidden_layers)


@dataclass(frozen=True)
class Outcome:
    stats: Stats
    passes: Counter[int]
    times: PassTimes

    def rate(self, times: PassTimes) -> float:
        """Tokens a second while decoding, had the same passes taken these times."""
        more = sum(
            count * (times.of(size) - self.times.of(size)) for size, count in self.passes.items()
        )
        return self.stats.decoded_tokens / (self.stats.decode_seconds + more)


@dataclass(frozen=True)
class Replay:
    runtime: Runtime
    recordings: Sequence[Recording]
    options: GenerateOptions
    times: PassTimes

    def run(
        self,
        drafters: Sequence[BaseDrafter],
        fixed: Policy | None = None,
        on_answer: Callable[[], None] = lambda: None,
    ) -> Outcome:
        """Each answer starts from cold caches, as in `draftline bench`."""
        target: Any = _RecordedTarget(self.runtime.target.model, self.times)
        drafters = [
            drafter.for_replay(lambda part: cast(Model, _OnRecordedCache(part, target)))
            for drafter in drafters
        ]
        replayed = self.runtime.with_drafters(drafters, fixed, model=target, clock=target.clock)
        stats = []
        for target.recording in self.recordings:
            replayed.clear_cache()
            request = replayed.request(target.recording.prompt, SamplingParams(**self.options))
            stats.append(replayed.run(request).stats)
            assert request.tokens == target.recording.tokens, "the replay left the recording"
            on_answer()
        replayed.clear_cache()
        return Outcome(total(stats), target.passes, self.times)
