"""`draftline chat`"""

import re
import sys
from collections.abc import Iterator
from contextlib import closing

from draftline.cli import flags
from draftline.errors import UsageError

_HELP = """\
/clear      start again
/exit       leave; so does Ctrl-D
/help       show this
Ctrl-C      stop the answer, and keep the conversation
Alt-Enter   start a new line; a paste is one turn
Up, Ctrl-R  go back to an earlier turn, or search for one"""


def chat(
    *,
    model: flags.ModelFlags,
    max_tokens: flags.MaxTokens = 512,
    sampling: flags.SamplingFlags,
    system: flags.System = None,
    speculate: flags.Speculate = True,
    show_drafts: flags.ShowDrafts = False,
) -> None:
    """Hold a conversation. /help lists the commands, and /exit or Ctrl-D ends it."""
    from draftline.cli import display
    from draftline.engine.results import collect

    options = sampling.options(max_tokens=max_tokens, speculate=speculate)
    runtime, is_terminal = model.load(), sys.stdin.isatty()
    if not runtime.inputs.chat_template.exists:
        raise UsageError(f"{model.model} has no chat template; use `draftline generate`")
    opening = [] if system is None else [{"role": "system", "content": system}]
    history = opening
    for turn in filter(None, map(str.strip, _typed_turns() if is_terminal else _piped_turns())):
        if turn in ("/exit", "/quit"):
            return
        if turn == "/clear":
            history = opening
            continue
        if turn == "/help" or (is_terminal and re.fullmatch(r"/[a-z?]+", turn)):
            display.note(_HELP)
            continue
        messages, chunks = [*history, {"role": "user", "content": turn}], []
        try:
            with closing(display.shown(runtime.stream(messages, **options), show_drafts)) as stream:
                for chunk in stream:
                    chunks.append(chunk)
            display.note(display.closing_line(collect(chunks), max_tokens))
        except (KeyboardInterrupt, UsageError) as error:
            if not is_terminal:
                raise
            cause = f"error: {error}" if isinstance(error, UsageError) else "\nstopped"
            display.note(f"{cause} (the conversation is kept; /clear starts again)")
        if chunks:
            answer = "".join(chunk.content for chunk in chunks)
            history = [*messages, {"role": "assistant", "content": answer}]


def _piped_turns() -> Iterator[str]:
    return (line.removeprefix("\ufeff") for line in sys.stdin)


def _typed_turns() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    editor = PromptSession[str]("> ", key_bindings=keys, output=create_output(sys.stderr))
    print("/help lists the commands", file=sys.stderr)
    while True:
        try:
            yield editor.prompt()
        except KeyboardInterrupt:
            print("/exit or Ctrl-D leaves", file=sys.stderr)
        except EOFError:
            return
