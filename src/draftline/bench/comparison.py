"""Decodes prompts plainly and speculatively, and sums up the difference."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from draftline.backends.cache.prefix_cache import TARGET, Prefix
from draftline.bench.pass_costs import PassTimer
from draftline.engine.results import Chunk, Result, Stats, collect, result_record, total
from draftline.errors import UsageError
from draftline.prompts.rows import Prompt
from draftline.runtime import Input, Runtime
from draftline.sampling.params import GenerateOptions
from draftline.spec_decode.planner.policy import FixedChain


@dataclass(frozen=True)
class Comparison:
    prompt: Prompt
    plain: Result
    speculative: Result
    identical: bool | None
    """None for unseeded sampling, where two runs are not meant to agree."""
    chunks: Sequence[Chunk] = ()
    """Of the speculative run."""
    turn: int = 1


def checked_inputs(
    runtime: Runtime, prompts: Sequence[Prompt], options: GenerateOptions, raw: bool
) -> list[Input]:
    """A stream checks its prompt at once, so a bad one fails before any runs."""
    inputs = []
    for prompt in prompts:
        try:
            inputs.append(runtime.input_for(prompt, raw))
            runtime.stream(inputs[-1], **options).close()
        except UsageError as error:
            raise UsageError(f"prompt {prompt.id}: {error}") from error
    return inputs


def compare(
    runtime: Runtime,
    prompt: Prompt,
    options: GenerateOptions,
    *,
    raw: bool = False,
    on_tokens: Callable[[int], None] = lambda count: None,
) -> Comparison:
    """Runs both from cold caches."""
    given = runtime.input_for(prompt, raw)
    plain_options = options | {"speculate": False, "cache_salt": "plain"}
    with (
        closing(runtime.stream(given, **plain_options)) as plain_stream,
        closing(runtime.stream(given, **options | {"speculate": True})) as speculative_stream,
    ):
        chunks = interleave([plain_stream, speculative_stream], runtime.clear_cache, on_tokens)
    plain, speculative = map(collect, chunks)
    repeatable = not options.get("temperature") or options.get("seed") is not None
    identical = plain == speculative if repeatable else None
    return Comparison(prompt, plain, speculative, identical, chunks[1])


def interleave(
    streams: Sequence[Iterator[Chunk]],
    before_start: Callable[[], None],
    on_tokens: Callable[[int], None] = lambda count: None,
) -> list[list[Chunk]]:
    """Drains the streams a pass at a time, always the one with the fewest tokens. Each is timed
    only in its own turns, so that a change in the machine's load falls on all alike."""
    chunks, counts = [list[Chunk]() for _ in streams], [0] * len(streams)
    running = dict(enumerate(streams))
    while running:
        side = min(running, key=counts.__getitem__)
        if not chunks[side]:
            before_start()
        chunks[side].append(chunk := next(running[side]))
        counts[side] += len(chunk.token_ids)
        on_tokens(sum(counts))
        if chunk.finish_reason:
            del running[side]
    return chunks


class Sweep:
    """Decodes prompts again with chains of fixed lengths."""

    LENGTHS = (1, 2, 3, 4, 6, 8)

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._stats = runtime, {length: list[Stats]() for length in self.LENGTHS}

    def add(self, given: Input, options: GenerateOptions, on_run: Callable[[], None]) -> None:
        """Only decoding is compared, so the target reuses the prompt. Its drafters do not."""
        for length, stats in self._stats.items():
            fixed = self._runtime.with_drafters(self._runtime.engine.drafters, FixedChain(length))
            fixed.engine.clear_cache()
            fixed.engine.caches.prefixes.entries = _target_prefixes(self._runtime)
            stats.append(collect(fixed.stream(given, **options)).stats)
            on_run()

    def report(self, comparisons: Sequence[Comparison]) -> list[dict[str, Any]]:
        plain = [run.plain.stats for run in comparisons if run.turn == 1]
        return [
            {
                "draft_tokens": length,
                "decode_speedup": _decode_speedup(total(plain), total(stats)),
                "decode_speedup_95": _interval(zip(plain, stats, strict=True)),
                "tokens_per_pass": total(stats).tokens_per_pass,
            }
            for length, stats in self._stats.items()
        ]


def pass_times(runtime: Runtime) -> dict[str, Any] | None:
    """After the text that the target read last."""
    target, prefixes = runtime.target.model, _target_prefixes(runtime)
    if not target.info.supports_rollback:
        return None
    cache = prefixes[-1].state.cache if prefixes else target.new_cache()
    text = prefixes[-1].text.tokens[: cache.length] if prefixes else []
    return asdict(PassTimer(target, cache, text).measure())


def _target_prefixes(runtime: Runtime) -> list[Prefix]:
    return [entry for entry in runtime.engine.caches.prefixes.entries if entry.owner is TARGET]


def summarise(comparisons: Sequence[Comparison]) -> dict[str, Any]:
    plain = total([run.plain.stats for run in comparisons])
    speculative = total([run.speculative.stats for run in comparisons])
    identical = [run.identical for run in comparisons if run.identical is not None]
    positions = zip(speculative.accepted_by_position, speculative.checked_by_position, strict=True)

    def speeds(stats: Stats) -> dict[str, float | None]:
        return {
            "decode_tokens_per_second": stats.tokens_per_second,
            "mean_first_token_seconds": stats.first_token_seconds / len(comparisons),
        }

    def overall_rate(stats: Stats) -> float:
        return stats.generated_tokens / (stats.first_token_seconds + stats.decode_seconds)

    return {
        "prompts": len(comparisons),
        "identical": sum(identical) if identical else None,
        "plain": speeds(plain),
        "speculative": speeds(speculative),
        "decode_speedup": _decode_speedup(plain, speculative),
        "decode_speedup_95": _interval(
            (run.plain.stats, run.speculative.stats) for run in comparisons
        ),
        "end_to_end_speedup": overall_rate(speculative) / overall_rate(plain),
        "tokens_per_pass": speculative.tokens_per_pass,
        "acceptance": speculative.acceptance,
        "acceptance_by_position": [accepted / checked for accepted, checked in positions],
    } | _draft_figures(speculative)


def _draft_figures(stats: Stats) -> dict[str, Any]:
    """The counts, and what vLLM and the papers derive from them."""
    drafts = stats.checked_by_position[0] if stats.checked_by_position else 0
    return {
        "drafts": drafts,
        "drafted_tokens": stats.drafted_tokens,
        "accepted_tokens": stats.accepted_tokens,
        "checked_by_position": stats.checked_by_position,
        "accepted_by_position": stats.accepted_by_position,
        "mean_acceptance_length": 1 + stats.accepted_tokens / drafts if drafts else None,
        "draft_acceptance_rate": stats.accepted_tokens / stats.drafted_tokens if drafts else None,
        "cumulative_acceptance_by_position": [
            accepted / drafts for accepted in stats.accepted_by_position
        ],
    }


def report(comparisons: Sequence[Comparison]) -> dict[str, Any]:
    categories = dict.fromkeys(run.prompt.category for run in comparisons)
    return {
        "overall": summarise(comparisons),
        "categories": {
            name: summarise([run for run in comparisons if run.prompt.category == name])
            for name in categories
        },
        "prompts": [
            {
                "id": run.prompt.id,
                "category": run.prompt.category,
                "turn": run.turn,
                "prompt": run.prompt.content,
                "identical": run.identical,
                "pieces": [piece for chunk in run.chunks for piece in chunk.pieces],
                "sources": [source for chunk in run.chunks for source in chunk.sources],
                "plain": result_record(run.plain),
                "speculative": result_record(run.speculative),
            }
            for run in comparisons
        ],
    }


def _decode_speedup(plain: Stats, speculative: Stats) -> float | None:
    if plain.tokens_per_second and speculative.tokens_per_second:
        return speculative.tokens_per_second / plain.tokens_per_second
    return None


def _interval(runs: Iterable[tuple[Stats, Stats]]) -> list[float] | None:
    """Returns a 95% bootstrap interval over prompts, each run plainly and speculatively."""
    table = np.array(  # [prompt, plain or speculative, tokens or seconds]
        [
            [(stats.decoded_tokens, stats.decode_seconds) for stats in pair]
            for pair in runs
            if _decode_speedup(*pair)
        ]
    )
    if len(table) < 4:
        return None
    sums = np.random.default_rng(0).multinomial(len(table), [1 / len(table)] * len(table), 2000)
    totals = np.tensordot(sums, table, 1)
    rates = totals[..., 0] / totals[..., 1]
    return [float(bound) for bound in np.quantile(rates[:, 1] / rates[:, 0], [0.025, 0.975])]
