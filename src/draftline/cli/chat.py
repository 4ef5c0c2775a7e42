"""`draftline chat`"""

import re
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from draftline.cli import flags
from draftline.errors import DraftlineError, UsageError

if TYPE_CHECKING:
    from draftline.cli.chat_session import ChatSession
    from draftline.runtime import Runtime
    from draftline.text.chat import Message

_COMMAND = re.compile(r"/([\w?-]*)(?:\s+(.*?))?\s*", re.DOTALL)  # which a path is not


def chat(
    source: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="As --model.")] = None,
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
    from draftline.cli.chat_session import ChatSession
    from draftline.cli.typing_prefill import prefill_as_typed

    if source and flags.is_given(context, "model"):
        raise UsageError(f"both {source} and {model.model} are given as the model; name only one")
    model = replace(model, model=source or model.model)
    options = sampling.options(max_tokens=max_tokens, speculate=speculate)
    runtime, is_terminal = model.load(), sys.stdin.isatty()
    if not runtime.inputs.chat_template.exists:
        raise UsageError(f"{model.model} has no chat template; use `draftline generate`")
    options |= flags.modelfile_options(context, runtime.target.checkpoint)
    session = ChatSession(runtime, options, system)
    read_line = _line_editor() if is_terminal else _piped_line
    while True:
        with prefill_as_typed(runtime.idle_prefill, session.messages()) as on_change:
            line = read_line(on_change)
        command = _COMMAND.fullmatch(line or "")
        if line is None or (command and command[1] in ("exit", "quit", "bye")):
            return
        try:
            if command and command[1] == "retry":
                _retry(runtime, session, show_drafts)
            elif command:
                session.run(command[1], command[2] or "")
            elif line.strip():
                _answer(runtime, session, {"role": "user", "content": line.strip()}, show_drafts)
        except (KeyboardInterrupt, DraftlineError) as error:
            if not is_terminal:
                raise
            cause = f"error: {error}" if isinstance(error, DraftlineError) else "\nstopped"
            display.note(f"{cause} (the conversation is kept)")


def _retry(runtime: "Runtime", session: "ChatSession", show_drafts: bool) -> None:
    """The earlier answer stays if no other comes."""
    from draftline.cli import display

    earlier, message = session.turns, session.take_back()
    count = len(session.turns)
    if not session.options["temperature"]:
        display.note("a greedy answer repeats; for another, first /set temperature 0.7")
    try:
        _answer(runtime, session, message, show_drafts)
    finally:
        if len(session.turns) == count:
            session.turns = earlier


def _answer(
    runtime: "Runtime", session: "ChatSession", message: "Message", show_drafts: bool
) -> None:
    """An answer that is interrupted is kept as far as it came."""
    from draftline.cli import display
    from draftline.cli.markdown_stream import rendered
    from draftline.engine.results import collect

    session.make_room(message)
    chunks, is_plain = [], show_drafts or not sys.stdout.isatty()
    try:
        with display.prefill_bar() as on_progress:
            stream = runtime.stream(session.messages(message), on_progress, **session.options)
            with closing(
                display.shown(stream, show_drafts) if is_plain else rendered(stream)
            ) as shown:
                for chunk in shown:
                    chunks.append(chunk)
        display.note(display.closing_line(collect(chunks), session.options["max_tokens"]))
    finally:
        if chunks:
            answer = "".join(chunk.content for chunk in chunks)
            session.turns += message, {"role": "assistant", "content": answer}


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
