"""`draftline chat` on a terminal."""

import sys

import pexpect
import pytest
from support.serving import ENVIRONMENT, eventually
from support.tiny import write_model

from draftline import LLM
from draftline.cli.typing_prefill import prefill_as_typed
from draftline.engine.results import collect

LETTERS = [f"--logit-bias={token}=100" for token in range(64, 90)]
READY = "\x1b[?2004h"  # the editor turns on bracketed paste
FIRST_TURN = 18  # the template's tokens


@pytest.fixture
def chat(tmp_path):
    model, terminals = write_model(tmp_path, max_position_embeddings=10**6), []

    def start(max_tokens):
        flags = ["-m", str(model), "--draft=none", f"--max-tokens={max_tokens}", *LETTERS]
        environment = ENVIRONMENT | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        command = ["-m", "draftline", "chat", *flags]
        terminals.append(pexpect.spawn(sys.executable, command, env=environment, timeout=60))
        return terminals[-1]

    yield start
    for terminal in terminals:
        terminal.close(force=True)


def type_in(terminal, keys):
    terminal.expect_exact(READY)
    terminal.send(keys)


def prompt_tokens(terminal):
    terminal.expect(r"read \d+ of (\d+) prompt")
    return int(terminal.match[1])


def test_a_paste_is_one_turn_and_comes_back_from_the_history(chat):
    terminal = chat(2)
    type_in(terminal, "\x1b[200~one\rtwo\x1b[201~\r")
    assert prompt_tokens(terminal) == FIRST_TURN + len("one\ntwo")
    type_in(terminal, "/clear\r")
    terminal.expect_exact(READY)
    terminal.expect_exact(">")
    terminal.send("\x1b[A\x1b[A\r")
    assert prompt_tokens(terminal) == FIRST_TURN + len("one\ntwo")
    type_in(terminal, "/help\r")
    terminal.expect_exact("start again")
    type_in(terminal, "\x04")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0


def test_ctrl_c_stops_the_answer_and_keeps_the_conversation(chat):
    terminal = chat(50_000)
    type_in(terminal, "one\r")
    terminal.expect("[a-z]{40}")
    terminal.sendintr()
    terminal.expect_exact("stopped")
    type_in(terminal, "half a thought\x03")
    type_in(terminal, "two\r")
    terminal.expect("[a-z]{40}")
    terminal.sendintr()
    type_in(terminal, "/exit\r")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0


def test_the_stopped_answer_is_in_the_next_prompt(target, command, monkeypatch):
    from draftline.cli import chat, display
    from draftline.runtime import Runtime

    def interrupted(stream, show_drafts):
        yield next(stream)
        raise KeyboardInterrupt

    prompts, stream = [], Runtime.stream

    def noting(runtime, messages, *more, **options):
        prompts.append(messages)
        return stream(runtime, messages, *more, **options)

    monkeypatch.setattr(Runtime, "stream", noting)
    monkeypatch.setattr(display, "shown", interrupted)
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    lines = iter(["one", "two", None])
    monkeypatch.setattr(chat, "_line_editor", lambda: lambda on_change: next(lines))
    assert command("chat", "-m", target, "--logit-bias=64=100")[0] == 0
    assert [message["content"] for message in prompts[1]] == ["one", "a", "two"]


def test_a_line_is_prefilled_as_it_is_typed(target):
    runtime, line = LLM(target, draft=None)._runtime, "one word after another " * 5
    entries = runtime.engine.caches.prefixes
    with prefill_as_typed(runtime.idle_prefill, []) as on_change:
        for typed in ("something else that is then deleted again", line):
            on_change(typed)
            start = runtime.inputs.encode(f"<s>user:{typed[:30]}", special=False)
            eventually(lambda: any(entry.text.tokens[:36] == start for entry in entries.entries))  # noqa: B023
            eventually(lambda: not runtime.idle_prefill.guesses)
    messages = [{"role": "user", "content": line + "and more"}]
    result = collect(runtime.stream(messages, max_tokens=5, logprobs=1))
    assert result.stats.cached_tokens == len("_user:" + line) - 3
    assert result == LLM(target, draft=None).chat(messages, max_tokens=5, logprobs=1)


def test_a_long_prefill_shows_a_bar(chat):
    terminal = chat(2)
    type_in(terminal, f"\x1b[200~{'word ' * 30_000}\x1b[201~\r")
    terminal.expect(r"prefilled [\d,]+ of 150,017 tokens")
