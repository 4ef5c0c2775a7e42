"""The tables that `draftline bench` prints from its JSON."""

from collections.abc import Mapping, Sequence
from typing import Any

from draftline.bench.spec_bench import TASKS
from draftline.cli.display import figure, print_table

_MAX_POSITIONS = 12
_TASK_HEADINGS = ("Multi-turn", "Transl.", "Summar.", "QA", "Math", "RAG")

Summaries = Sequence[tuple[str, Mapping[str, Any]]]


def print_tables(results: Mapping[str, Any]) -> None:
    overall, categories = results["overall"], [*results["categories"].items()]
    summaries = [*(categories if len(categories) > 1 else ()), ("overall", overall)]
    _print_speeds(summaries)
    _print_acceptance(summaries)
    if overall["drafts"]:
        _print_positions(overall)
    if results["sweep"]:
        patterns = {"draft_tokens": "{}", "decode_speedup": "{:.2f}x"}
        patterns |= {"decode_speedup_95": "{0[0]:.2f} to {0[1]:.2f}", "tokens_per_pass": "{:.2f}"}
        print_table(
            ["Chain of", "Decode speed-up", "95% interval", "Tokens a pass"],
            ([figure(row[name], patterns[name]) for name in patterns] for row in results["sweep"]),
        )
    if results["spec_bench"]:
        _print_spec_bench(results["spec_bench"])
    if interval := overall["decode_speedup_95"]:
        print(" 95% interval of the decode speed-up: {:.2f}x to {:.2f}x".format(*interval))


def _print_speeds(summaries: Summaries) -> None:
    rows = []
    for name, summary in summaries:
        sides = summary["plain"], summary["speculative"]
        rows.append(
            [
                name,
                *(figure(side["decode_tokens_per_second"], "{:.1f}") for side in sides),
                ", ".join(f"{side['mean_first_token_seconds']:.2f}" for side in sides) + " s",
                figure(summary["decode_speedup"], "{:.2f}x"),
                figure(summary["end_to_end_speedup"], "{:.2f}x"),
                figure(summary["tokens_per_pass"], "{:.2f}"),
                figure(summary["identical"], f"{{}}/{summary['prompts']}"),
            ]
        )
    headers = ["Category", "Plain\ntokens/s", "Spec.\ntokens/s", "First token\nplain, spec."]
    print_table([*headers, "Decode\nspeed-up", "End to\nend", "Tokens\na pass", "Same"], rows)


def _print_acceptance(summaries: Summaries) -> None:
    print_table(
        ["Category", "Drafts", "Mean acceptance\nlength", "Accepted of\ndrafted", "Of verified"],
        (
            [
                name,
                str(summary["drafts"]),
                figure(summary["mean_acceptance_length"], "{:.2f}"),
                _share(summary["accepted_tokens"], summary["drafted_tokens"]),
                _share(summary["accepted_tokens"], sum(summary["checked_by_position"])),
            ]
            for name, summary in summaries
        ),
    )


def _print_positions(summary: Mapping[str, Any]) -> None:
    counts = zip(summary["accepted_by_position"], summary["checked_by_position"], strict=True)
    rows = [
        [str(position), _share(accepted, checked), _share(accepted, summary["drafts"])]
        for position, (accepted, checked) in enumerate(counts, 1)
    ]
    headers = ["Acceptance by draft position", "Of the times reached", "Cumulative, of all drafts"]
    print_table(headers, rows[:_MAX_POSITIONS])


def _print_spec_bench(tasks: Mapping[str, Mapping[str, Any]]) -> None:
    def row(label: str, name: str, pattern: str) -> list[str]:
        values = (tasks.get(task, {}).get(name) for task in (*TASKS, "overall"))
        return [label, *(figure(value, pattern) for value in values)]

    print_table(
        ["Spec-Bench", *_TASK_HEADINGS, "Overall"],
        [
            row("Speed-up", "speedup", "{:.2f}x"),
            row("Mean accepted tokens", "mean_accepted_tokens", "{:.2f}"),
            row("Questions", "questions", "{}"),
        ],
    )


def _share(part: int, whole: int) -> str:
    return f"{part}/{whole} {part / whole:4.0%}" if whole else "-"
