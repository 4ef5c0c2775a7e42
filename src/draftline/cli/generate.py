"""`draftline generate`"""

import os
import stat
import sys
from typing import Annotated

import typer

from draftline import windows
from draftline.cli import flags
from draftline.errors import UsageError
from draftline.text.encoding import decode_text


def generate(
    prompt: Annotated[str | None, typer.Argument(help="By default, standard input.")] = None,
    *,
    context: typer.Context,
    stdin: Annotated[
        bool, typer.Option("--stdin", help="Append standard input to the prompt.")
    ] = False,
    model: flags.ModelFlags,
    max_tokens: flags.MaxTokensOrZero = 512,
    sampling: flags.SamplingFlags,
    system: flags.System = None,
    raw: flags.Raw = False,
    speculate: flags.Speculate = True,
    show_drafts: flags.ShowDrafts = False,
    json: flags.Json = False,
    logprobs: Annotated[
        int | None, typer.Option(help="With --json: each token's logprob, and this many others.")
    ] = None,
) -> None:
    """Stream the answer to one prompt."""
    from draftline.cli import display
    from draftline.engine.results import collect, result_record

    options = sampling.options(max_tokens=max_tokens, logprobs=logprobs, speculate=speculate)
    if logprobs is not None and not json:
        raise UsageError("logprobs are shown only in JSON; add --json")
    if system is not None and raw:
        raise UsageError("a system message needs the chat template; drop --system or --raw")
    prompt = _read_prompt(prompt, stdin)
    if not prompt or not (raw or prompt.strip()):
        raise UsageError("the prompt is empty; give one as an argument or on standard input")

    runtime = model.load()
    options |= flags.modelfile_options(context, runtime.target.checkpoint)
    given = runtime.as_input(prompt, raw)
    if system is not None:
        given = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
    with display.prefill_bar() as on_progress:
        stream = runtime.stream(given, on_progress, **options)
        result = collect(stream if json else display.shown(stream, show_drafts))
    if json:
        display.print_json({"format_version": display.FORMAT_VERSION} | result_record(result))
    if _has_unread_input():
        display.note("warning: standard input was not read; add --stdin to append it to the prompt")
    display.note(display.closing_line(result, options["max_tokens"]))


def _read_prompt(argument: str | None, append: bool) -> str | None:
    """Beside an argument, standard input is read only on request: it may feed a `while read`."""
    if argument == "-" or (argument is None and (append or _is_redirected())):
        return _read_input()
    if not append:
        return argument
    if not (text := _read_input()).strip():
        raise UsageError("standard input is empty; pipe text in, or drop --stdin")
    return f"{argument}\n\n{text}"


def _read_input() -> str:
    return decode_text(sys.stdin.buffer.read(), "standard input") if sys.stdin else ""


def _is_redirected() -> bool:
    return bool(sys.stdin) and not sys.stdin.isatty()


def _has_unread_input() -> bool:
    """Counts the waiting bytes without taking any."""
    if not _is_redirected():
        return False
    try:
        if stat.S_ISREG((status := os.fstat(sys.stdin.fileno())).st_mode):
            return status.st_size > sys.stdin.buffer.tell()
        if sys.platform == "win32":
            return windows.bytes_in_pipe(sys.stdin.fileno()) > 0
        import fcntl
        import termios

        return any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))
    except OSError:  # a device that has no count
        return False
