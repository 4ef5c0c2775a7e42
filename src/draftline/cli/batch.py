"""`draftline batch`"""

import time
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from draftline.cli import flags
from draftline.errors import UsageError


def batch(
    prompts: Annotated[
        Path, typer.Argument(help="JSON, JSON Lines, CSV, or text with a prompt on each line.")
    ],
    *,
    output: Annotated[Path, typer.Option("--output", "-o", help="JSON Lines of results.")],
    model: flags.ModelFlags,
    max_tokens: flags.MaxTokens = 512,
    sampling: flags.SamplingFlags,
    raw: flags.Raw = False,
    speculate: flags.Speculate = True,
    concurrency: Annotated[int, typer.Option(min=1, help="Rows to answer at once.")] = 16,
) -> None:
    """Answer a file of prompts. Run again, it goes on where it was stopped."""
    from draftline import offline
    from draftline.cli import display
    from draftline.text.prompts import Prompt, read_rows

    options, read = sampling.options(max_tokens=max_tokens, speculate=speculate), read_rows(prompts)
    rows = offline.keyed([row for row in read if isinstance(row, Prompt)])
    settings = offline.settings_of(model.model, model.weights, model.dtype, max_tokens, raw)
    settings |= sampling.changed()
    with closing(offline.ResultsFile(output, offline.fingerprint(settings))) as results:
        errors = [str(row) for row in read if isinstance(row, UsageError)]
        for error in errors:
            display.note(f"error: {error}")
        left = {key: prompt for key, prompt in rows.items() if key not in results.done}
        done, failed, tokens = len(rows) - len(left), len(errors), 0
        if done:
            display.note(f"{done} of {len(read)} rows are in {output} already")
        if strays := len(results.done - rows.keys()):
            display.note(f"{output} also holds {strays} for rows that are not in {prompts}")
        runtime, start = model.load() if left else None, time.perf_counter()
        with display.progress_bar() as bar:
            task = bar.add_task("answering", total=len(read), completed=done + failed)
            answers = (
                offline.answer(runtime, left, options, raw=raw, concurrency=concurrency)
                if runtime
                else ()
            )
            for key, result in answers:
                if isinstance(result, Exception):
                    failed += 1
                    display.note(f"error: {prompts}, {rows[key].place}: {result}")
                else:
                    results.add(key, rows[key], result)
                    done, tokens = done + 1, tokens + len(result.token_ids)
                bar.update(task, advance=1, refresh=True)
                if bar.disable and (done + failed) % max(len(read) // 100, 1) == 0:
                    display.note(f"row {done + failed} of {len(read)} done")
    rate = f", {tokens / (time.perf_counter() - start):.1f} tokens/s" if tokens else ""
    display.note(f"{done} of {len(read)} rows answered{rate}")
    if failed:
        display.note(f"error: {failed} could not be; mend them and run the same command again")
        raise typer.Exit(1)
