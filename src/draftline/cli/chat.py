"""`draftline chat`"""

import re
import sys
from collections.abc import Callable
from contextlib import closing

import typer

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
    context: typer.Context,
    model: flags.ModelFlags,
    max_tokens: flags.MaxTokens = 512,
    sampling: flags.SamplingFlags,
    system: flags.System = None,
    speculate: flags.Speculate = True,
    show_drafts: flags.ShowDrafts = False,
) -> None:
    """Hold a conversation. /help lists the commands, and /exit or Ctrl-D ends it."""
    from draftline.cli import display
    from draftline.cli.typing_prefill import prefill_as_typed
    from draftline.engine.results import collect

    options = sampling.options(max_tokens=max_tokens, speculate=speculate)
    runtime, is_terminal = model.load(), sys.stdin.isatty()
    if not runtime.inputs.chat_template.exists:
        raise UsageError(f"{model.model} has no chat template; use `draftline generate`")
    options |= flags.modelfile_options(context, runtime.target.checkpoint)
    opening = [] if system is None else [{"role": "system", "content": system}]
    history, read_line = opening, _line_editor() if is_terminal else _piped_line
    while True:
        with prefill_as_typed(runtime.idle_prefill, history) as on_change:
            line = read_line(on_change)
        if line is None or (turn := line.strip()) in ("/exit", "/quit"):
            return
        if not turn:
            continue
        if turn == "/clear":
            history = opening
            continue
        if turn == "/help" or (is_terminal and re.fullmatch(r"/[a-z?]+", turn)):
            display.note(_HELP)
            continue
        messages, chunks = [*history, {"role": "user", "content": turn}], []
        try:
            with display.prefill_bar() as on_progress:
                stream = runtime.stream(messages, on_progress, **options)
                with closing(display.shown(stream, show_drafts)) as shown:
                    for chunk in shown:
                        chunks.append(chunk)
            display.note(display.closing_line(collect(chunks), options["max_tokens"]))
        except (KeyboardInterrupt, UsageError) as error:
            if not is_terminal:
                raise
            cause = f"error: {error}" if isinstance(error, UsageError) else "\nstopped"
            display.note(f"{cause} (the conversation is kept; /clear starts again)")
        if chunks:
            answer = "".join(chunk.content for chunk in chunks)
            history = [*messages, {"role": "assistant", "content": answer}]


_OnChange = Callable[[str], None]


def _piped_line(on_change: _OnChange) -> str | None:
    line = sys.stdin.readline()
    return line.removeprefix("\ufeff") if line else None


def _line_editor() -> Callable[[_OnChange], str | None]:
    """Returns a function that reads a turn, or gives None at the end of the input."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.buffer import Buffer
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    editor = PromptSession[str]("> ", key_bindings=keys, output=create_output(sys.stderr))
    print("/help lists the commands", file=sys.stderr)

    def read_line(on_change: _OnChange) -> str | None:
        def changed(buffer: Buffer) -> None:
            on_change(buffer.text)

        editor.default_buffer.on_text_changed += changed
        try:
            return editor.prompt()
        except KeyboardInterrupt:
            print("/exit or Ctrl-D leaves", file=sys.stderr)
            return ""
        except EOFError:
            return None
        finally:
            editor.default_buffer.on_text_changed -= changed

    return read_line
