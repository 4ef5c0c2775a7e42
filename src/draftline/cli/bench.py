"""`draftline bench`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from draftline.cli import flags
from draftline.errors import UsageError

FORMAT_VERSION = 1

_load = flags.panel("Under load")


def bench(
    *,
    prompts: Annotated[
        Path | None, typer.Option(help="JSON Lines, or text with a prompt on each line.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only the first prompts.")] = None,
    model: flags.ModelFlags,
    max_tokens: flags.MaxTokens = 128,
    sampling: flags.SamplingFlags,
    raw: flags.Raw = False,
    show_answers: Annotated[
        bool, typer.Option("--show-answers", help="Print both answers to each prompt.")
    ] = False,
    concurrency: Annotated[
        list[str] | None, _load(help="Numbers of clients, such as 1,2,4: measures throughput.")
    ] = None,
    rounds: Annotated[int, _load(min=1, help="Turns that each side takes.")] = 1,
    url: Annotated[str | None, _load(help="A draftline server to measure instead.")] = None,
    json: flags.Json = False,
) -> None:
    """Compare plain and speculative decoding on a set of prompts."""
    from draftline.cli import display
    from draftline.measure import environment
    from draftline.measure.bench import Comparison, as_input, compare, report
    from draftline.measure.prompts import read_prompts

    options = sampling.options(max_tokens=max_tokens)
    chosen = read_prompts(prompts)[:limit]
    header = {
        "format_version": FORMAT_VERSION,
        "settings": asdict(model) | dict(options) | {"raw": raw},
    }
    if concurrency or url:
        from draftline.cli.bench_load import bench_load

        return bench_load(
            chosen, model, options, raw, concurrency or ["1"], rounds, url, json and header
        )
    llm = model.load()
    for prompt in chosen:  # a stream checks its prompt at once, so a bad one fails before any runs
        try:
            llm.stream(as_input(llm, prompt.content, raw), **options).close()
        except UsageError as error:
            raise UsageError(f"prompt {prompt.id}: {error}") from error

    comparisons: list[Comparison] = []
    with display.progress_bar() as bar:
        task = bar.add_task("benchmarking", total=len(chosen))

        def advance(tokens: int) -> None:
            done = len(comparisons) + tokens / (2 * max_tokens)
            bar.update(task, completed=done, refresh=True)

        for prompt in chosen:
            comparisons.append(compare(llm, prompt, options, raw=raw, on_tokens=advance))
            if bar.disable:
                display.note(f"prompt {len(comparisons)} of {len(chosen)} done")

    results = report(comparisons)
    if json:
        display.print_json(header | environment.record() | {"loaded": llm.describe()} | results)
    else:
        for it in comparisons if show_answers else ():
            print(f"Prompt: {it.prompt.content}\n")
            for name, result in (("Plain", it.plain), ("Speculative", it.speculative)):
                print(f"{name} ({display.closing_line(result.stats)}):\n{result.text}\n")
        _print_tables(results)
    if any(it.identical is False for it in comparisons):
        if llm.describe()["backend"] == "torch":
            display.note("some outputs differ: PyTorch rounds differently with the size of a pass")
            return
        display.note("error: some outputs differ, which is a fault in draftline; please report it")
        raise typer.Exit(1)


def _print_tables(results: dict[str, Any]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    overall = results["overall"]
    rows = [*results["categories"].items()] if len(results["categories"]) > 1 else []
    headers = ["Plain\ntokens/s", "Spec.\ntokens/s", "First token\nplain, spec."]
    headers += ["Decode\nspeed-up", "End to\nend", "Tokens\na pass", "Same"]
    style: dict[str, Any] = {"box": box.SIMPLE_HEAD, "pad_edge": False, "padding": 0}
    speeds = Table("Category", *(Column(it, justify="right") for it in headers), **style)
    acceptance = Table("Category", "Acceptance by draft position, %", **style)
    for name, row in [*rows, ("overall", overall)]:
        sides = row["plain"], row["speculative"]
        speeds.add_row(
            name,
            *(_figure(side["decode_tokens_per_second"], "{:.1f}") for side in sides),
            ", ".join(f"{side['mean_first_token_seconds']:.2f}" for side in sides) + " s",
            _figure(row["decode_speedup"], "{:.2f}x"),
            _figure(row["end_to_end_speedup"], "{:.2f}x"),
            _figure(row["tokens_per_pass"], "{:.2f}"),
            _figure(row["identical"], f"{{}}/{row['prompts']}"),
        )
        shares = row["acceptance_by_position"][:12]
        acceptance.add_row(name, " ".join(f"{100 * share:3.0f}" for share in shares) or "-")
    console = Console(markup=False, highlight=False)
    console.print(speeds, acceptance)
    if interval := overall["decode_speedup_95"]:
        console.print(" 95% interval of the decode speed-up: {:.2f}x to {:.2f}x".format(*interval))


def _figure(value: float | None, pattern: str) -> str:
    return "-" if value is None else pattern.format(value)
