"""`draftline generate`"""

import sys
from typing import Annotated

import typer

from draftline.cli import flags
from draftline.errors import UsageError
from draftline.text.encoding import decode_text


def generate(
    prompt: Annotated[str | None, typer.Argument(help="By default, standard input.")] = None,
    *,
    model: flags.ModelFlags,
    max_tokens: flags.MaxTokens = 512,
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
    if prompt == "-" or (prompt is None and sys.stdin and not sys.stdin.isatty()):
        prompt = decode_text(sys.stdin.buffer.read(), "standard input")
    if not prompt or not (raw or prompt.strip()):
        raise UsageError("the prompt is empty; give one as an argument or on standard input")

    runtime = model.load()
    given = runtime.as_input(prompt, raw)
    if system is not None:
        given = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
    stream = runtime.stream(given, **options)
    result = collect(stream) if json else display.show_answer(stream, show_drafts)
    if json:
        display.print_json({"format_version": display.FORMAT_VERSION} | result_record(result))
    display.note(display.closing_line(result.stats))
