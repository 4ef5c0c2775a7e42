"""Decodes prompts plainly and speculatively, and sums up the difference."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from draftline.bench.pass_costs import PassTimer
from draftline.engine.results import Chunk, Result, Stats, collect, result_record, total
from draftline.errors import UsageError
from draftline.llm import LLM, GenerateOptions, Input, as_input
from draftline.spec_decode.planner.fixed import FixedChain
from draftline.text.prompts import Prompt


@dataclass(frozen=True)
class Comparison:
    prompt: Prompt
    plain: Result
    speculative: Result
    identical: bool | None
    """None for unseeded sampling, where two runs are not meant to agree."""
    chunks: Sequence[Chunk] = ()
    """Of the speculative run."""


def checked_inputs(
    llm: LLM, prompts: Sequence[Prompt], options: GenerateOptions, raw: bool
) -> list[Input]:
    """A stream checks its prompt at once, so a bad one fails before any runs."""
    inputs = [as_input(llm, it.content, raw) for it in prompts]
    for prompt, given in zip(prompts, inputs, strict=True):
        try:
            llm.stream(given, **options).close()
        except UsageError as error:
            raise UsageError(f"prompt {prompt.id}: {error}") from error
    return inputs


def compare(
    llm: LLM,
    prompt: Prompt,
    options: GenerateOptions,
    *,
    raw: bool = False,
    on_tokens: Callable[[int], None] = lambda count: None,
) -> Comparison:
    """Runs both from cold caches."""
    given = as_input(llm, prompt.content, raw)
    plain_options = options | {"speculate": False, "cache_salt": "plain"}
    with (
        closing(llm.stream(given, **plain_options)) as plain_stream,
        closing(llm.stream(given, **options | {"speculate": True})) as speculative_stream,
    ):
        chunks = in_turns([plain_stream, speculative_stream], llm.clear_cache, on_tokens)
    plain, speculative = map(collect, chunks)
    repeatable = not options.get("temperature") or options.get("seed") is not None
    identical = plain == speculative if repeatable else None
    return Comparison(prompt, plain, speculative, identical, chunks[1])


def in_turns(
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

    def __init__(self, llm: LLM) -> None:
        self._llm, self._stats = llm, {length: list[Stats]() for length in self.LENGTHS}

    def add(self, given: Input, options: GenerateOptions, on_run: Callable[[], None]) -> None:
        """Only decoding is compared, so the target reuses the prompt. Its drafters do not."""
        prefixes = self._llm._engine.prefixes
        for length, stats in self._stats.items():
            fixed = self._llm._redrafted(self._llm._engine.drafters, FixedChain(length))
            fixed._engine.clear_drafters()
            fixed._engine.prefixes = prefixes
            stats.append(collect(fixed.stream(given, **options)).stats)
            on_run()

    def report(self, comparisons: Sequence[Comparison]) -> list[dict[str, Any]]:
        plain = total([it.plain.stats for it in comparisons])
        return [
            {
                "draft_tokens": length,
                "decode_speedup": _decode_speedup(plain, total(stats)),
                "tokens_per_pass": total(stats).tokens_per_pass,
            }
            for length, stats in self._stats.items()
        ]


def pass_times(llm: LLM) -> dict[str, Any] | None:
    """After the text that the target read last."""
    target, prefixes = llm._engine.target, llm._engine.prefixes.entries
    if not target.info.supports_rollback:
        return None
    cache = prefixes[-1].state[0] if prefixes else target.new_cache()
    return asdict(PassTimer(target, cache).measure())


def summarise(comparisons: Sequence[Comparison]) -> dict[str, Any]:
    plain = total([it.plain.stats for it in comparisons])
    speculative = total([it.speculative.stats for it in comparisons])
    identical = [it.identical for it in comparisons if it.identical is not None]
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
        "decode_speedup_95": _interval(comparisons),
        "end_to_end_speedup": overall_rate(speculative) / overall_rate(plain),
        "tokens_per_pass": speculative.tokens_per_pass,
        "acceptance": speculative.acceptance,
        "acceptance_by_position": [accepted / checked for accepted, checked in positions],
    }


def report(comparisons: Sequence[Comparison]) -> dict[str, Any]:
    categories = dict.fromkeys(it.prompt.category for it in comparisons)
    return {
        "overall": summarise(comparisons),
        "categories": {
            name: summarise([it for it in comparisons if it.prompt.category == name])
            for name in categories
        },
        "prompts": [
            {
                "id": it.prompt.id,
                "category": it.prompt.category,
                "prompt": it.prompt.content,
                "identical": it.identical,
                "pieces": [piece for chunk in it.chunks for piece in chunk.pieces],
                "sources": [source for chunk in it.chunks for source in chunk.sources],
                "plain": result_record(it.plain),
                "speculative": result_record(it.speculative),
            }
            for it in comparisons
        ],
    }


def _decode_speedup(plain: Stats, speculative: Stats) -> float | None:
    if plain.tokens_per_second and speculative.tokens_per_second:
        return speculative.tokens_per_second / plain.tokens_per_second
    return None


def _interval(comparisons: Sequence[Comparison]) -> list[float] | None:
    """A 95% bootstrap interval over prompts."""
    runs = [(it.plain.stats, it.speculative.stats) for it in comparisons]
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
    return [float(it) for it in np.quantile(rates[:, 1] / rates[:, 0], [0.025, 0.975])]
