"""`draftline bench`"""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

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
    from draftline.bench import spec_bench
    from draftline.cli import display
    from draftline.cli.bench_tables import print_tables
    from draftline.prompts.rows import read_prompts, warn_of_unused_fields

    options = sampling.options(max_tokens=max_tokens)
    chosen = read_prompts(prompts)[:limit]
    is_spec_bench = spec_bench.is_its_file(chosen)
    if concurrency or url:
        from draftline.cli.bench_load import bench_load

        if report or sweep:
            raise UsageError("--report and --sweep are for single requests; run them separately")
        warn_of_unused_fields(chosen)
        return bench_load(chosen, model, options, raw, concurrency or ["1"], rounds, url, json)
    if rounds != 1:
        display.note("--rounds has no effect without --concurrency")
    if report:
        _check_place(report)
    runtime = model.load(saves=False)
    is_chat = runtime.inputs.chat_template.exists and not raw
    warn_of_unused_fields(chosen, ["turns"] if is_spec_bench and is_chat else [])
    inputs, lengths = (
        measuring.checked_inputs(runtime, chosen, options, raw),
        measuring.Sweep(runtime),
    )

    comparisons: list[measuring.Comparison] = []
    with display.progress_bar() as bar:
        task = bar.add_task("benchmarking", total=len(chosen))
        runs = 2 + sweep * len(lengths.LENGTHS)

        def advance(tokens: int) -> None:
            bar.update(task, completed=done + tokens / (runs * max_tokens), refresh=True)

        for done, (prompt, given) in enumerate(zip(chosen, inputs, strict=True)):
            first = measuring.compare(runtime, prompt, options, raw=raw, on_tokens=advance)
            comparisons.append(first)
            if sweep:
                lengths.add(
                    given, options, lambda: bar.update(task, advance=1 / runs, refresh=True)
                )
            if is_spec_bench and is_chat:
                comparisons += spec_bench.later_turns(runtime, first, options)
            display.fail_if_a_drafter_did(runtime)
            if bar.disable:
                display.note(f"prompt {done + 1} of {len(chosen)} done")

    results = measuring.report(comparisons) | {
        "spec_bench": spec_bench.table(comparisons) if is_spec_bench else None,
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
            print(display.for_stdout(f"Prompt: {comparison.prompt.content}\n"))
            for name, result in (
                ("Plain", comparison.plain),
                ("Speculative", comparison.speculative),
            ):
                text = display.for_stdout(result.text)
                print(f"{name} ({display.summary(result.stats)}):\n{text}\n")
        print_tables(results)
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
