"""A conversation at the terminal: its messages and options, and the commands that change them."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from draftline.cli.display import note
from draftline.engine.truncation import cut_for, starting_at
from draftline.errors import UsageError
from draftline.prompts.fields import field_name
from draftline.runtime import Runtime
from draftline.sampling.params import GenerateOptions
from draftline.storage import replacing
from draftline.text.chat import Message, checked_messages
from draftline.text.conversation import Conversation
from draftline.text.encoding import read_text

FORMAT_VERSION = 1

_OLLAMA_SETTINGS = {
    "think": ("reasoning_effort", "medium"),
    "nothink": ("reasoning_effort", "none"),
    "num_predict": ("max_tokens", ""),
}

HELP = """\
/retry           answer the last message again
/undo            take back the last message and its answer
/system [TEXT]   set the system message, or show it; /system "" removes it
/set [NAME X]    set an option, such as temperature 0.7, or show them all
/save FILE       write the conversation as JSON; /load FILE reads it
/clear           start again
/exit            leave; so does Ctrl-D
Ctrl-C           stop the answer, and keep the conversation
Alt-Enter        start a new line; a paste is one turn
Up, Ctrl-R       go back to an earlier turn, or search for one
To send a message that begins with a slash, put a space before it."""


class ChatSession:
    def __init__(self, runtime: Runtime, options: GenerateOptions, system: str | None) -> None:
        self._runtime, self.options, self._system = runtime, options, system
        self.turns: list[Message] = []
        self._dropped = 0
        """How many of the first turns the model is no longer shown. They are still saved."""

    def messages(self, *added: Message) -> list[Message]:
        return [*self._opening(), *starting_at(self._dropped, self.turns), *added]

    def make_room(self, message: Message) -> None:
        """Drops the oldest turns if the answer would have little room."""
        params, options = self._runtime.split_options(dict(self.options))
        whole = Conversation.of([*self._opening(), *self.turns, message], options)
        cut = cut_for(whole, self._runtime.inputs, params.max_tokens)
        dropped = max(cut - len(self._opening()), 0)
        if dropped > self._dropped:
            note(f"the context is full, so the {dropped} oldest messages are dropped")
        self._dropped = dropped

    def take_back(self) -> Message:
        """Removes the user's last message and what follows it, and returns that message."""
        users = [at for at, turn in enumerate(self.turns) if turn["role"] == "user"]
        if not users:
            raise UsageError("there is no message yet")
        message, self.turns = self.turns[users[-1]], self.turns[: users[-1]]
        self._dropped = min(self._dropped, len(self.turns))
        return message

    def run(self, command: str, argument: str) -> None:
        actions: dict[str, Callable[[str], object]] = {
            "help": lambda _: note(HELP),
            "?": lambda _: note(HELP),
            "undo": lambda _: note(f"took back: {self.take_back()['content']:.60}"),
            "clear": lambda _: self._start_from([]),
            "system": self._set_system,
            "set": self._set,
            "save": self._save,
            "load": self._load,
        }
        if command not in actions:
            raise UsageError(f"there is no command /{command:.30}; /help lists them")
        actions[command](argument)

    def _opening(self) -> list[Message]:
        return [] if self._system is None else [{"role": "system", "content": self._system}]

    def _start_from(self, turns: list[Message]) -> None:
        self.turns, self._dropped = turns, 0

    def _set_system(self, text: str) -> None:
        if text:
            self._system = _unquoted(text) or None
        note(f"system: {self._system}" if self._system else "there is no system message")

    def _set(self, argument: str) -> None:
        """It takes Ollama's spellings too."""
        name, _, text = argument.removeprefix("parameter ").partition(" ")
        name, value = _OLLAMA_SETTINGS.get(name, (field_name(name), ""))
        if name == "system":
            return self._set_system(text.strip())
        if not name:
            shown = (f"{name} {json.dumps(value)}" for name, value in self.options.items() if value)
            return note("\n".join(shown))
        if not (text := text.strip() or value):
            raise UsageError("/set needs a name and a value, as in /set temperature 0.7")
        parsed: Any = text
        with suppress(ValueError, RecursionError):
            parsed = json.loads(text)
        if (name, parsed) == ("max_tokens", -1):
            parsed = self._runtime.inputs.context_length
        options = self.options | {name: parsed}
        self._runtime.request(
            [{"role": "user", "content": "?"}], *self._runtime.split_options(dict(options))
        )
        self.options = options
        note(f"{name} is now {text}")

    def _save(self, name: str) -> None:
        if os.path.exists(path := _path("save", name)):
            try:
                _read(path, only_ours=True)
            except UsageError:
                raise UsageError(f"{path} exists and is not a saved chat; name another") from None
        saved = {"format_version": FORMAT_VERSION, "messages": [*self._opening(), *self.turns]}
        with replacing(path) as partial:
            partial.write_text(json.dumps(saved, indent=1) + "\n")
        note(f"saved {len(self.turns)} messages in {path}")

    def _load(self, name: str) -> None:
        messages = _read(_path("load", name))
        has_system = bool(messages) and messages[0]["role"] == "system"
        self._system = messages[0]["content"] if has_system else None
        self._start_from(messages[has_system:])
        note(f"loaded {len(self.turns)} messages")


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] in "\"'" else text


def _path(command: str, name: str) -> Path:
    if not name:
        raise UsageError(f"/{command} needs a file, as in /{command} chat.json")
    return Path(os.path.expanduser(_unquoted(name)))


def _read(path: Path, *, only_ours: bool = False) -> list[Message]:
    """Others' files may hold a bare list of messages."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"{path} is not a plain file; name one that /save wrote")
    try:
        saved = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON ({error}); name one that /save wrote") from None
    match saved:
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise UsageError(f"{path} is from a later draftline; upgrade to read it")
        case {"format_version": _, "messages": messages}:
            pass
        case {"messages": messages} | [*messages] if not only_ours:
            pass
        case _:
            raise UsageError(f"{path} holds no messages; name a file that /save wrote")
    return [*checked_messages(messages)] if messages != [] else []
