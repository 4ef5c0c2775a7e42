import pytest

from draftline import LLM, Result, Stats
from draftline.bench import spec_bench
from draftline.bench.comparison import Comparison, compare, summarise
from draftline.prompts.rows import Prompt

PROMPT = Prompt("1", "all", "one prompt, five times")


def test_every_timed_run_starts_cold(target, draft):
    llm = LLM(target, draft=[draft, "lookup"], draft_tokens=3)
    runs = [
        compare(llm._runtime, PROMPT, {"max_tokens": limit}) for limit in (30, 30, 30, 30, 30, 1)
    ]
    assert all(run.identical for run in runs)
    assert not any(
        run.plain.stats.cached_tokens or run.speculative.stats.cached_tokens for run in runs
    )
    assert len({run.speculative.stats.target_passes for run in runs[:5]}) == 1
    assert not any(run.plain.stats.drafted_tokens for run in runs)
    assert summarise(runs[-1:])["decode_speedup"] is None


def test_a_difference_is_noticed(target, monkeypatch):
    llm = LLM(target)
    stream = llm._runtime.stream
    monkeypatch.setattr(
        llm._runtime, "stream", lambda _, **options: stream(str(options["speculate"]), **options)
    )
    assert compare(llm._runtime, PROMPT, {"max_tokens": 9}).identical is False
    assert compare(llm._runtime, PROMPT, {"max_tokens": 9, "temperature": 1}).identical is None


def test_rates_are_total_tokens_over_total_time():
    def result(tokens, seconds, **more):
        counts = {"generated_tokens": tokens + 1, "decoded_tokens": tokens, **more}
        stats = Stats(first_token_seconds=1, decode_seconds=seconds, **counts)
        return Result(text="", token_ids=[], logprobs=None, finish_reason="stop", stats=stats)

    short = result(
        10, 1, target_passes=5, drafted_tokens=10, checked_by_position=[5], accepted_by_position=[5]
    )
    long = result(
        90,
        4,
        target_passes=45,
        drafted_tokens=115,
        checked_by_position=[45, 30],
        accepted_by_position=[30, 15],
    )
    summary = summarise(
        [
            Comparison(PROMPT, result(10, 1), short, True),
            Comparison(PROMPT, result(90, 9), long, False),
        ]
    )
    assert summary["decode_speedup"] == summary["tokens_per_pass"] == 2
    assert summary["end_to_end_speedup"] == pytest.approx(12 / 7)
    assert summary["acceptance_by_position"] == [0.7, 0.5]
    assert summary["identical"] == 1
    assert (summary["drafts"], summary["mean_acceptance_length"]) == (50, 2)
    assert summary["draft_acceptance_rate"] == 0.4
    assert summary["cumulative_acceptance_by_position"] == [0.7, 0.3]


def test_spec_bench_takes_the_mean_of_its_questions_speeds():
    def turn(number, tokens, plain_seconds, speculative_seconds):
        stats = (
            Stats(generated_tokens=tokens, first_token_seconds=1, decode_seconds=seconds - 1)
            for seconds in (plain_seconds, speculative_seconds)
        )
        results = [
            Result(text="", token_ids=[], logprobs=None, finish_reason="stop", stats=side)
            for side in stats
        ]
        return Comparison(Prompt("1", "coding", "a"), *results, True, turn=number)

    figures = spec_bench.table([turn(1, 30, 3, 1), turn(2, 10, 1, 1), turn(1, 100, 10, 10)])
    assert figures["mt_bench"]["speedup"] == (20 + 10) / (10 + 10)
