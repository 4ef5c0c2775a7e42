"""`draftline batch` on an OpenAI Batch API file."""

import json
import subprocess
import sys

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

HELLO = [{"role": "user", "content": "Hello"}]


def row(name, url="/v1/chat/completions", **body):
    given = {"messages": HELLO} if "chat" in url else {}
    return {
        "custom_id": name,
        "method": "POST",
        "url": url,
        "body": {"model": "gpt"} | given | body,
    }


@pytest.fixture
def run(command, target, tmp_path):
    def run(rows, *flags):
        prompts, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        prompts.write_text("".join(json.dumps(row) + "\n" for row in rows))
        status, _, errors = command("batch", prompts, "-o", output, "-m", target, *flags)
        lines = output.read_bytes().splitlines() if output.exists() else []
        written = {row["custom_id"]: row for row in map(json.loads, lines)}
        assert len(written) == len(lines)
        return status, written, errors

    return run


def test_rows_get_the_apis_output_rows(run, plain):
    rows = [
        row("chat", max_completion_tokens=7, logprobs=True),
        row("flags"),
        row("choices", n=3, temperature=1, seed=5),
        row("text", "/v1/completions", prompt=["a", "b"], echo=True),
    ]
    status, written, _ = run(rows, "--max-tokens=5", "--temperature=0")
    assert status == 0
    for result in written.values():
        assert result["id"].startswith("batch_req_")
        assert (result["error"], result["response"]["status_code"]) == (None, 200)
    bodies = {name: result["response"]["body"] for name, result in written.items()}
    chat, flags, choices = (
        ChatCompletion.model_validate(bodies[name]).choices for name in ("chat", "flags", "choices")
    )
    expected = plain.chat(HELLO, max_tokens=7, logprobs=0)
    assert chat[0].message.content == expected.text
    assert [token.logprob for token in chat[0].logprobs.content] == [
        token.logprob for token in expected.logprobs
    ]
    assert flags[0].message.content == plain.chat(HELLO, max_tokens=5).text
    assert len({choice.message.content for choice in choices}) == 3
    assert choices[0].message.content == plain.chat(HELLO, max_tokens=5, temperature=1, seed=5).text
    assert [choice.text for choice in Completion.model_validate(bodies["text"]).choices] == [
        prompt + plain.generate(prompt, max_tokens=5).text for prompt in "ab"
    ]


def test_a_required_tool_is_called(run):
    schema = {"type": "object", "properties": {}, "additionalProperties": False}
    tool = {"type": "function", "function": {"name": "lamp", "parameters": schema}}
    _, written, _ = run([row("a", tools=[tool], tool_choice=tool)], "--max-tokens=200")
    (choice,) = written["a"]["response"]["body"]["choices"]
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "lamp", "arguments": "{}"}


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (row("b", temperature=-1), "temperature"),
        (row("b", use_beam_search=True), "use_beam_search"),
        (row("b", stream=True), "stream"),
        (row("b", "/v1/embeddings", input="a"), "/v1/embeddings"),
        (row("b") | {"method": "GET"}, "GET"),
    ],
)
def test_a_bad_row_is_named_and_can_be_mended(run, bad, cause):
    status, first, errors = run([row("a"), bad], "--max-tokens=3")
    assert (status, [*first]) == (1, ["a"])
    assert any("line 2" in line and cause in line for line in errors.splitlines())
    status, second, _ = run([row("b"), row("a")], "--max-tokens=3")
    assert (status, [*second], second["a"]) == (0, ["a", "b"], first["a"])


def test_a_repeated_custom_id_is_refused(run):
    status, written, errors = run([row("a"), row("a", seed=1)])
    assert (status, written) == (2, {})
    assert "custom_id 'a'" in errors


def test_it_needs_no_server_extra():
    code = "import sys, draftline.batch.openai; sys.exit('fastapi' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_what_no_flag_sets_is_as_on_the_server(run, plain, tmp_path):
    def choices(*flags):
        (tmp_path / "out.jsonl").unlink(missing_ok=True)
        body = run([row("a", n=3, ignore_eos=True)], *flags)[1]["a"]["response"]["body"]
        return {choice["message"]["content"] for choice in body["choices"]}, body["usage"]

    texts, usage = choices()
    room = plain._runtime.inputs.context_length - usage["prompt_tokens"]
    assert (len(texts), usage["completion_tokens"]) == (3, 3 * room)
    assert room != 512
    texts, usage = choices("--temperature=0", "--max-tokens=9")
    assert (len(texts), usage["completion_tokens"]) == (1, 27)
