"""A program that follows the user docs keeps working, so their examples and names are tests."""

import inspect
import re
from pathlib import Path

import pytest
from support.serving import Server

import draftline
from draftline import LLM, Chunk, Result, Stats
from draftline.sampling.params import SamplingParams

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
COMMANDS = ["generate", "chat", "batch", "serve", "bench", "advise", "audit", "train", "models"]


def run_examples(page, names, replacements=None):
    examples = re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)
    assert examples
    for example in examples:
        for old, new in (replacements or {}).items():
            example = example.replace(old, new)
        exec(example, names)
    return names


@pytest.mark.parametrize("page", ["README.md", "api.md"])
def test_the_library_examples(page, smollm, monkeypatch, capsys):
    monkeypatch.setattr(draftline, "LLM", lambda model: LLM(smollm, max_context=80))
    run_examples(page, {})
    assert "sky" in capsys.readouterr().out


def test_the_drafter_example(smollm):
    names = run_examples("drafters.md", {})
    result = names["result"]
    assert result == LLM(smollm, draft=None).generate(names["prompt"], max_tokens=30)
    assert result.stats.accepted_tokens > 5


def test_the_tool_example(plain):
    tools = [{"type": "function", "function": {"name": "lamp", "parameters": {"type": "object"}}}]
    names = {"llm": plain, "messages": [{"role": "user", "content": "on"}], "tools": tools}
    assert run_examples("tools.md", names)["messages"][1]["role"] == "assistant"


def test_the_client_example(target, capsys):
    with Server(target, "--served-name=smol", "--max-context=60") as server:
        run_examples("server.md", {}, {"http://127.0.0.1:8000": server.url})
    assert "tokens_per_pass" in capsys.readouterr().out


def names_in_table(heading):
    (rows,) = re.findall(rf"^\| {heading} \|.*\n((?:\|.*\n)+)", PAGES["api.md"], re.MULTILINE)
    return {name for row in rows.splitlines() for name in re.findall(r"`(\w+)", row.split("|")[1])}


def test_the_names_in_the_api_tables():
    assert names_in_table("Argument") == inspect.signature(LLM).parameters.keys()
    assert names_in_table("Option") == SamplingParams.__annotations__.keys()
    assert names_in_table("Member") == {name for name in dir(LLM) if name[0] != "_"}
    for kinds in ([Result, Chunk], [Stats]):
        for kind in kinds:
            names = names_in_table(f"`{kinds[0].__name__}`") - (
                {"message"} if kind is Chunk else set()
            )
            assert names <= {*dir(kind), *kind.__annotations__}


def test_the_flags_of_each_command_that_is_shown(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    flags = {name: set(re.findall(r"--[\w-]+", command(name, "--help")[1])) for name in COMMANDS}
    shown = re.findall(rf"draftline ({'|'.join(COMMANDS)}) ([^`\n]*)", "".join(PAGES.values()))
    assert len(shown) > 20
    for name, arguments in shown:
        assert set(re.findall(r"--[\w-]+", arguments)) <= flags[name], arguments
    for page in ("cli.md", "server.md", "advice.md", "training.md", "ollama.md"):
        listed = re.findall(r"^\| `(--[\w-]+)", PAGES[page], re.MULTILINE)
        assert set(listed) <= set().union(*flags.values())
