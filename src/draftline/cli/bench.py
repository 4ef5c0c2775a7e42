"""`draftline bench`"""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from draftline.cli import flags
from draftline.errors import UsageError

_load = flags.panel("Under load")


def bench(
    *,
    prompts: flags.Prompts = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only the first prompts.")] = None,
    model: flags.ModelFlags,
    max_tokens: flags.MaxTokens = 128,
    sampling: flags.SamplingFlags,
    raw: flags.Raw = False,
    show_answers: Annotated[
        bool, typer.Option("--show-answers", help="Print both answers to each prompt.")
    ] = False,
    report: Annotated[Path | None, typer.Option(help="Write the results as an HTML page.")] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="Also time fixed draft lengths.")] = False,
    concurrency: Annotated[
        list[str] | None, _load(help="Numbers of clients, such as 1,2,4: measures throughput.")
    ] = None,
    rounds: Annotated[int, _load(min=1, help="Turns that each side takes.")] = 1,
    url: Annotated[str | None, _load(help="A draftline server to measure instead.")] = None,
    json: flags.Json = False,
) -> None:
    """Compare plain and speculative decoding on a set of prompts."""
    from draftline.bench import comparison as measuring
    from draftline.cli import display
    from draftline.text.prompts import read_prompts

    options = sampling.options(max_tokens=max_tokens)
    chosen = read_prompts(prompts)[:limit]
    if concurrency or url:
        from draftline.cli.bench_load import bench_load

        if report or sweep:
            raise UsageError("--report and --sweep are for single requests; run them separately")
        return bench_load(chosen, model, options, raw, concurrency or ["1"], rounds, url, json)
    if rounds != 1:
        display.note("--rounds has no effect without --concurrency")
    if report:
        _check_place(report)
    runtime = model.load()
    inputs, lengths = (
        measuring.checked_inputs(runtime, chosen, options, raw),
        measuring.Sweep(runtime),
    )

    comparisons: list[measuring.Comparison] = []
    with display.progress_bar() as bar:
        task = bar.add_task("benchmarking", total=len(chosen))
        runs = 2 + sweep * len(lengths.LENGTHS)

        def advance(tokens: int) -> None:
            done = len(comparisons) + tokens / (runs * max_tokens)
            bar.update(task, completed=done, refresh=True)

        for prompt, given in zip(chosen, inputs, strict=True):
            comparisons.append(
                measuring.compare(runtime, prompt, options, raw=raw, on_tokens=advance)
            )
            if sweep:
                lengths.add(
                    given, options, lambda: bar.update(task, advance=1 / runs, refresh=True)
                )
            if bar.disable:
                display.note(f"prompt {len(comparisons)} of {len(chosen)} done")

    results = measuring.report(comparisons) | {
        "sweep": lengths.report(comparisons) if sweep else None,
        "passes": measuring.pass_times(runtime) if report else None,
    }
    results = display.saved(
        asdict(model) | dict(options) | {"raw": raw}, runtime.describe(), results
    )
    if json:
        display.print_json(results)
    else:
        for comparison in comparisons if show_answers else ():
            print(f"Prompt: {comparison.prompt.content}\n")
            for name, result in (
                ("Plain", comparison.plain),
                ("Speculative", comparison.speculative),
            ):
                print(f"{name} ({display.summary(result.stats)}):\n{result.text}\n")
        _print_tables(results)
    if report:
        from draftline.bench.report import render
        from draftline.storage import write_text

        write_text(report, render(results))
        display.note(f"wrote {report}")
    if any(comparison.identical is False for comparison in comparisons):
        if not runtime.target.model.info.batch_invariant:
            display.note("some outputs differ: PyTorch rounds differently with the size of a pass")
            return
        display.note("error: some outputs differ, which is a fault in draftline; please report it")
        raise typer.Exit(1)


def _check_place(path: Path) -> None:
    """Before the run, which a mistake here would waste."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise UsageError(f"--report takes a file whose name ends in .html, not {path}")
    if not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise UsageError(f"cannot write in the folder {path.parent}; make it, or name another")


def _print_tables(results: dict[str, Any]) -> None:
    from draftline.cli.display import figure, print_table

    overall = results["overall"]
    rows = [*results["categories"].items()] if len(results["categories"]) > 1 else []
    speeds, acceptance = [], []
    for name, row in [*rows, ("overall", overall)]:
        sides = row["plain"], row["speculative"]
        speeds.append(
            [
                name,
                *(figure(side["decode_tokens_per_second"], "{:.1f}") for side in sides),
                ", ".join(f"{side['mean_first_token_seconds']:.2f}" for side in sides) + " s",
                figure(row["decode_speedup"], "{:.2f}x"),
                figure(row["end_to_end_speedup"], "{:.2f}x"),
                figure(row["tokens_per_pass"], "{:.2f}"),
                figure(row["identical"], f"{{}}/{row['prompts']}"),
            ]
        )
        shares = row["acceptance_by_position"][:12]
        acceptance.append([name, " ".join(f"{100 * share:3.0f}" for share in shares) or "-"])
    headers = ["Category", "Plain\ntokens/s", "Spec.\ntokens/s", "First token\nplain, spec."]
    print_table([*headers, "Decode\nspeed-up", "End to\nend", "Tokens\na pass", "Same"], speeds)
    print_table(["Category", "Acceptance by draft position, %"], acceptance, "left")
    if results["sweep"]:
        names = ("draft_tokens", "{}"), ("decode_speedup", "{:.2f}x"), ("tokens_per_pass", "{:.2f}")
        print_table(
            ["Chain of", "Decode speed-up", "Tokens a pass"],
            ([figure(row[name], pattern) for name, pattern in names] for row in results["sweep"]),
        )
    if interval := overall["decode_speedup_95"]:
        print(" 95% interval of the decode speed-up: {:.2f}x to {:.2f}x".format(*interval))
