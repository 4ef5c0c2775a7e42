"""`draftline bench --concurrency`"""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from draftline.bench import load
from draftline.cli import display, flags
from draftline.errors import UsageError
from draftline.prompts.rows import Prompt
from draftline.sampling.params import GenerateOptions

_MAX_CLIENTS = 512


def bench_load(
    prompts: Sequence[Prompt],
    model: flags.ModelFlags,
    options: GenerateOptions,
    raw: bool,
    concurrency: Sequence[str],
    rounds: int,
    url: str | None,
    json: bool,
) -> None:
    words = ",".join(concurrency).replace(",", " ").split()
    if not words or not all(word.isdecimal() and 1 <= int(word) <= _MAX_CLIENTS for word in words):
        raise UsageError(f"--concurrency takes numbers from 1 to {_MAX_CLIENTS}, such as 1,2,4")
    if url and model != flags.ModelFlags():
        raise UsageError("with --url the server has the model; leave out the flags for one")
    if url:
        ask, loaded = load.over_http(url, raw), dict[str, Any](url=url)
    else:
        runtime = model.load(saves=False)
        ask, loaded = load.in_process(runtime, raw), runtime.describe()

    levels, rows = list(map(int, words)), []
    with display.progress_bar() as bar:
        answers = 2 * rounds * sum(len(load.requests_for(prompts, clients)) for clients in levels)
        task = bar.add_task("benchmarking", total=answers)

        def advance() -> None:
            bar.update(task, advance=1, refresh=True)

        for clients in levels:
            rows.append(load.throughput(ask, prompts, options, clients, rounds, advance))
            if not url:
                display.fail_if_a_drafter_did(runtime)
            if bar.disable:
                display.note(f"level {len(rows)} of {len(levels)} done")
    if json:
        settings = asdict(model) | dict(options) | {"raw": raw}
        results = {"rounds": rounds, "concurrency": rows}
        return display.print_json(display.saved(settings, loaded, results))
    print("         Total tokens/s             Machine-s a million tokens")
    print("Clients    Plain    Spec.  Speed-up        Plain        Spec.   Same")
    for row in rows:
        sides = row["plain"], row["speculative"]
        rates = "".join(f"{side['tokens_per_second']:9.1f}" for side in sides)
        costs = "".join(f"{side['machine_seconds_per_million_tokens']:13,.0f}" for side in sides)
        same = "-" if row["identical"] is None else f"{row['identical']}/{row['requests']}"
        print(f"{row['clients']:7}{rates}{row['speedup']:9.2f}x{costs}{same:>7}")
