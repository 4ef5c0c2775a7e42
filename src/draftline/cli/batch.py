"""`draftline batch`"""

import time
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from draftline.cli import flags
from draftline.errors import UsageError
from draftline.logger import log

if TYPE_CHECKING:
    from draftline.batch.rows import Answers
    from draftline.prompts.rows import Prompt, Rows
    from draftline.runtime import Runtime
    from draftline.sampling.params import GenerateOptions


def batch(
    prompts: Annotated[
        Path,
        typer.Argument(help="JSON Lines (OpenAI's Batch API too), JSON, CSV, or lines of text."),
    ],
    *,
    context: typer.Context,
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="JSON Lines of results, or a .csv of the rows and answers."
        ),
    ],
    template: Annotated[
        str | None, typer.Option(help="Makes each prompt from columns: 'Is this kind? {Review}'.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="For each row that has none.")] = None,
    model: flags.ModelFlags,
    max_tokens: flags.MaxTokens = 512,
    sampling: flags.SamplingFlags,
    raw: flags.Raw = False,
    speculate: flags.Speculate = True,
    concurrency: Annotated[int, typer.Option(min=1, help="Rows to answer at once.")] = 16,
) -> None:
    """Answer a file of prompts. Run again, it goes on where it was stopped."""
    from draftline.batch import keys
    from draftline.batch.results import ResultsFile
    from draftline.batch.spreadsheet import Spreadsheet, is_spreadsheet
    from draftline.checkpoint.registry import open_checkpoint
    from draftline.cli import display

    options = sampling.options(max_tokens=max_tokens, speculate=speculate)
    given = {name: value for name, value in options.items() if flags.is_given(context, name)}
    if system is not None and raw:
        raise UsageError("a system message needs the chat template; drop --system or --raw")
    rows, read = _read(prompts, template, system)
    errors, failed = read.errors, read.bad
    sheet = Spreadsheet(output, read) if is_spreadsheet(output) else None
    count, tokens = len(rows) + failed, 0
    settings = keys.settings_of(model.model, model.weights, model.dtype, max_tokens, raw)
    settings |= sampling.changed() | keys.prompt_settings(model.chat_template, model.thinking)
    framing = {"template": template, "system": system}
    settings |= {name: text for name, text in framing.items() if text is not None}
    with closing(ResultsFile(sheet.results if sheet else output)) as results, ExitStack() as ending:
        for error in errors:
            display.note(f"error: {error}")
        # A first run loads first, so that a model that cannot run is not downloaded.
        runtime = None if results.done else model.load()
        checkpoint = (
            runtime.target.checkpoint
            if runtime
            else open_checkpoint(
                model.model,
                revision=model.revision,
                lora=model.lora,
                trust_remote_code=model.trust_remote_code,
            )
        )
        if own := flags.modelfile_options(context, checkpoint):
            options, settings["from_modelfile"] = options | own, " ".join(sorted(own))
        earlier = keys.by_contents(settings, checkpoint, model.max_context, sampled=True)
        results.use_settings(
            keys.by_contents(
                settings | keys.api_settings(rows, given), checkpoint, model.max_context
            ),
            {earlier, *keys.by_name(settings)},
        )
        if sheet:
            sheet.check_unedited(results, rows)
            ending.callback(sheet.write, results, rows)  # after Ctrl-C too
        results.follow(rows)
        left = {key: prompt for key, prompt in rows.items() if key not in results.done}
        if done := len(rows) - len(left):
            display.status(f"{done} of {count} rows are in {output} already")
        if strays := len(results.done) - done:
            display.status(f"{output} also holds {strays} for rows that are not in {prompts}")
        runtime, start = (runtime or model.load()) if left else None, time.perf_counter()
        with display.progress_bar() as bar:
            task = bar.add_task("answering", total=count, completed=done + failed)
            for key, result in (
                _answers(runtime, left, options, given, raw, concurrency) if runtime else ()
            ):
                if isinstance(result, Exception):
                    failed += 1
                    display.note(f"error: {prompts}, {rows[key].place}: {result}")
                else:
                    results.add(key, rows[key], result.fields)
                    done, tokens = done + 1, tokens + result.tokens
                bar.update(task, advance=1, refresh=True)
                if bar.disable and (done + failed) % max(count // 100, 1) == 0:
                    display.status(f"row {done + failed} of {count} done")
    rate = f", {tokens / (time.perf_counter() - start):.1f} tokens/s" if tokens else ""
    display.status(f"{done} of {count} rows answered{rate}")
    if failed:
        display.note(f"error: {failed} could not be; mend them and run the same command again")
        raise typer.Exit(1)


def _answers(
    runtime: "Runtime",
    rows: Mapping[str, "Prompt"],
    options: "GenerateOptions",
    given: Mapping[str, object],
    raw: bool,
    concurrency: int,
) -> "Answers":
    """`given` are the options that the user set. For the rest, API requests have the server's."""
    from draftline.batch.rows import answer

    plain = {key: prompt for key, prompt in rows.items() if not prompt.is_api_request}
    yield from answer(runtime, plain, options, raw=raw, concurrency=concurrency)
    if requests := {key: prompt for key, prompt in rows.items() if key not in plain}:
        from draftline.batch import openai

        name = runtime.target.checkpoint.name
        if any(prompt.record["body"].get("model", name) != name for prompt in requests.values()):
            log.warning("the rows name another model; %s answers them, as --model says", name)
        if raw:
            log.warning("--raw has no effect on API requests; their url decides")
        yield from openai.answer(runtime, requests, given, concurrency=concurrency)


def _read(
    path: Path, template: str | None, system: str | None
) -> tuple[Mapping[str, "Prompt"], "Rows"]:
    from draftline.batch.keys import keyed
    from draftline.batch.options import warn_of_unused_options
    from draftline.prompts.rows import read_rows
    from draftline.prompts.template import Template

    parsed = None if template is None else Template(template)
    rows = read_rows(path, whole_requests=True, template=parsed)
    prompts = rows.prompts if system is None else [row.with_system(system) for row in rows.prompts]
    warn_of_unused_options(prompts)
    for name, times in Counter(prompt.id for prompt in prompts).most_common(1):
        if times > 1 and any(prompt.is_api_request for prompt in prompts):
            raise UsageError(
                f"{times} rows of {path} have the custom_id {name!r}; make each unique"
            )
        if times > 1:
            log.warning(
                "%d rows of %s have the id %r, and so will their results", times, path, name
            )
    return keyed(prompts), rows
