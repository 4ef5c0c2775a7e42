"""`draftline chat`"""

import sys
from collections.abc import Iterator
from contextlib import suppress

from draftline.cli import flags
from draftline.errors import UsageError


def chat(
    *,
    model: flags.ModelFlags,
    max_tokens: flags.MaxTokens = 512,
    sampling: flags.SamplingFlags,
    system: flags.System = None,
    speculate: flags.Speculate = True,
    show_drafts: flags.ShowDrafts = False,
) -> None:
    """Hold a conversation, a line a turn. /clear starts again, and /exit or Ctrl-D ends it."""
    from draftline.cli import display

    options = sampling.options(max_tokens=max_tokens, speculate=speculate)
    runtime = model.load()
    if not runtime.inputs.chat_template.exists:
        raise UsageError(f"{model.model} has no chat template; use `draftline generate`")
    opening = [] if system is None else [{"role": "system", "content": system}]
    history = opening
    for line in _lines():
        if line in ("/exit", "/quit"):
            return
        if line == "/clear":
            history = opening
            continue
        messages = [*history, {"role": "user", "content": line}]
        try:
            result = display.show_answer(runtime.stream(messages, **options), show_drafts)
        except UsageError as error:
            if not sys.stdin.isatty():
                raise
            display.note(f"error: {error} (the conversation is kept; /clear starts again)")
        else:
            history = [*messages, {"role": "assistant", "content": result.text}]
            display.note(display.closing_line(result, max_tokens))


def _lines() -> Iterator[str]:
    editing = sys.stdin.isatty() and sys.stdout.isatty()
    if editing:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() line editing and history)
    with suppress(EOFError):
        while True:
            if sys.stdin.isatty() and not editing:
                print("> ", end="", file=sys.stderr, flush=True)
            if line := input("> " if editing else "").removeprefix("\ufeff").strip():
                yield line
