"""`draftline chat` on a terminal."""

import sys
from pathlib import Path

import pexpect
import pyte
import pytest
from support.serving import ENVIRONMENT, eventually
from support.tiny import write_model

from draftline import LLM
from draftline.cli.chat_session import ChatSession
from draftline.cli.typing_prefill import prefill_as_typed
from draftline.engine.results import collect

LETTERS = [f"--logit-bias={token}=100" for token in range(64, 90)]
READY = "\x1b[?2004h"  # the editor turns on bracketed paste
FIRST_TURN = 18  # the template's tokens


@pytest.fixture
def chat(tmp_path):
    model, terminals = write_model(tmp_path, max_position_embeddings=10**6), []

    def start(max_tokens, *more):
        flags = [str(model), "--draft=none", f"--max-tokens={max_tokens}", *LETTERS, *more]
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


def test_commands(chat, tmp_path):
    def says(keys, words):
        type_in(terminal, f"{keys}\r")
        terminal.expect_exact(words)

    terminal, saved = chat(2), tmp_path / "my chat.json"
    says("/sytem Be brief", "there is no command /sytem")
    says("/undo", "no message yet")
    says("/system abc", "system: abc")
    says("/set temperature hot", "temperature must be")
    says("/set parameter num_predict 3", "max_tokens is now 3")
    says("/usr/bin is what?", "3 tokens")
    first = prompt_tokens(terminal)
    says("/retry", "3 tokens")
    assert prompt_tokens(terminal) == first
    says(f"/save {tmp_path / 'config.json'}", "is not a saved chat")
    says(f"/save {saved}", "saved 2 messages")
    says("/undo", "took back: /usr/bin")
    says('/system ""', "no system message")
    says("a", "3 tokens")
    assert prompt_tokens(terminal) == FIRST_TURN + 1
    says(f"/load {saved}", "loaded 2 messages")
    says("/retry", "3 tokens")
    assert prompt_tokens(terminal) == first


def test_a_full_context_drops_the_oldest_turns(chat, tmp_path):
    terminal, lengths = chat(5, "--max-context=200", "--system=abc"), []
    for _ in range(6):
        type_in(terminal, "x" * 20 + "\r")
        lengths.append(prompt_tokens(terminal))
        assert (b"oldest messages are dropped" in terminal.before) == (
            lengths[-1] < max(lengths[-2:])
        )
    assert max(lengths) <= 195 and lengths != sorted(lengths)
    type_in(terminal, "x" * 300 + "\r")
    terminal.expect_exact("the conversation is kept")
    type_in(terminal, f"/save {tmp_path / 'all.json'}\r")
    terminal.expect_exact("saved 12 messages")


def test_a_loaded_chat_keeps_its_later_system_messages(tmp_path):
    runtime = LLM(write_model(tmp_path), draft=None, max_context=200)._runtime
    session, rule = ChatSession(runtime, {"max_tokens": 5}, "a"), {"role": "system", "content": "b"}
    turn = [{"role": role, "content": "x" * 15} for role in ("user", "assistant")]
    session.turns = [*turn, rule, *turn * 8]
    session.make_room(turn[0])
    kept = session.messages(turn[0])
    assert kept[1:3] == [rule, turn[0]] and len(kept) < 10


def test_markdown_and_dim_reasoning(tmp_path):
    program = f"""
import sys
from pathlib import Path
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from support import templates
from support.scripted import Scripted
from draftline.cli import flags, markdown_stream
from draftline.cli.main import main
model = Scripted(Path({str(tmp_path)!r}), templates.source_of("qwen3"))
text = "<think>hm</think>**bold** List<int> \\x1b]0;x"
model.say(text + "\\n\\n- one\\n\\n```\\na\\n\\nb\\n```\\nend")
flags.ModelFlags.load = lambda self: model.llm._runtime
markdown_stream._REDRAW_SECONDS = 0
main()
"""
    environment = ENVIRONMENT | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "NO_COLOR": ""}
    terminal = pexpect.spawn(sys.executable, ["-c", program, "chat"], env=environment, timeout=60)
    type_in(terminal, "a\r")
    prompt_tokens(terminal)
    screen = pyte.Screen(80, 24)
    pyte.ByteStream(screen).feed(terminal.before)
    lines = [line.strip() for line in screen.display if line.strip()]
    assert lines[-7:-1] == ["hm", "bold List<int> \\x1b]0;x", "• one", "a", "b", "end"]
    assert b"\x1b[2mhm" in terminal.before and b"\x1b[1mbold" in terminal.before
    terminal.close(force=True)
