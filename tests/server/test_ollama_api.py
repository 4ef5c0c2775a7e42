"""Ollama's routes, and the fields of llama.cpp's and vLLM's clients."""

import json
import re

import pytest
from support import templates
from support.scripted import Scripted
from support.serving import HELLO, Server

from draftline.server.api.ollama_schema import duration_seconds

ASK = {"model": "any", "messages": HELLO}
LAMP = {"function": {"name": "lamp", "parameters": {"type": "object"}}}
GBNF = 'root ::= item ("," item){2}\nitem ::= [0-9] | "(" item "}"'


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return Scripted(tmp_path_factory.mktemp("thinker"), templates.source_of("qwen3"))


@pytest.fixture
def client(thinker):
    with thinker.client(max_queue=2) as client:
        yield client


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_and_calls(thinker, client, stream):
    call = '<tool_call>\n{"name": "lamp", "arguments": {"on": true}}\n</tool_call>'
    thinker.say(f"<think>Hm, é.</think>Yes.{call}\n{call}")
    reply = client.post("/api/chat", json=ASK | {"tools": [LAMP], "think": True, "stream": stream})
    assert ("ndjson" in reply.headers["content-type"]) == stream
    lines = [*map(json.loads, reply.text.splitlines())]
    messages = [line["message"] for line in lines]
    assert "".join(message.get("thinking", "") for message in messages) == "Hm, é."
    assert "".join(message["content"] for message in messages) == "Yes."
    assert [call["function"] for message in messages for call in message.get("tool_calls", ())] == [
        {"index": index, "name": "lamp", "arguments": {"on": True}} for index in (0, 1)
    ]
    assert [line["done"] for line in lines] == [False] * (len(lines) - 1) + [True]


def test_think_false_closes_the_reasoning(thinker, client):
    thinker.say("Yes.")
    client.post("/api/chat", json=ASK | {"think": False})
    assert "</think>" in thinker.inputs.tokenizer.decode(thinker.model.prompt)


def test_a_long_chat_loses_its_oldest_turns_and_seldom_changes_its_start(thinker, client):
    context = thinker.inputs.context_length
    messages, starts = [{"role": "system", "content": "Be kind."}], []
    for turn in range(24):
        messages.append({"role": "user", "content": f"turn {turn} " + "x" * (context // 12)})
        thinker.say("Yes.")
        reply = client.post("/api/chat", json=ASK | {"messages": messages, "stream": False}).json()
        messages.append(reply["message"])
        prompt = thinker.inputs.tokenizer.decode(thinker.model.prompt)
        kept = [*map(int, re.findall(r"turn (\d+)", prompt))]
        assert kept == [*range(kept[0], turn + 1)] and "Be kind." in prompt
        assert reply["prompt_eval_count"] <= context * 3 / 4
        assert len(kept) > min(turn, 2)
        starts.append(kept[0])
    assert starts[5] == 0 and starts == sorted(starts) and 1 < len(set(starts)) < 7

    too_long = [*messages, {"role": "user", "content": "x" * context}]
    for body in {"messages": messages[:-1], "truncate": False}, {"messages": too_long}:
        reply = client.post("/api/chat", json=ASK | body)
        assert reply.status_code == 400 and "context length" in reply.json()["error"]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("chat", ASK | {"options": {"mirostat": 2}}, 400, "mirostat"),
        ("chat", ASK | {"options": {"temperature": -1}}, 400, "temperature"),
        ("chat", ASK | {"keep_alive": "soon"}, 400, "keep_alive"),
        ("chat", ASK | {"messages": [HELLO[0] | {"images": ["AA=="]}]}, 400, "only text"),
        ("chat", ASK | {"messages": HELLO * 10_001}, 400, "messages"),
        ("chat", ASK | {"format": {"title": "x" * 300_000}}, 400, "schemas take over"),
        ("generate", {"model": "any", "prompt": "x" * 30_000}, 400, "context"),
        ("generate", {"model": "any", "prompt": "x", "context": [10**6]}, 400, "token"),
        ("generate", {"model": "any", "prompt": "x", "template": "{{ .Prompt }}"}, 400, "template"),
        ("embed", {"model": "any", "input": "x"}, 404, "--embedding-model"),
        ("embed", {"model": "any", "input": ["x"] * 2049}, 400, "input"),
        ("embed", {"model": "any", "input": [[1]]}, 400, "not token ids"),
        ("create", {"model": "new"}, 405, "only reads"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(client, path, body, status, cause):
    reply = client.post(f"/api/{path}", json=body)
    assert reply.status_code == status and cause in reply.json()["error"]


@pytest.mark.parametrize("path", ["chat", "generate", "show", "embed", "embeddings"])
def test_the_guards_on_a_body(client, path):
    def status(body, **headers):
        return client.post(f"/api/{path}", content=body, headers=headers).status_code

    assert status(b" " * (9 << 20)) == 413
    assert "nested" in client.post(f"/api/{path}", content=b"[" * 99).json()["error"]
    assert (
        "Content-Type"
        in client.post(f"/api/{path}", content=b"{}", headers={"origin": "null"}).text
    )


def test_durations():
    given = [0, "0", 90.5, "1h30m", "250ms", "-1m", -1, "10"]
    assert [*map(duration_seconds, given)] == [0, 0, 90.5, 5400, 0.25, *[float("inf")] * 2, 10]


def test_other_servers_flags_and_fields(target, plain):
    flags = "--alias", "any", "-c", "200", "--temp", "0.8", "--seed=3", "-n", "20", "--jinja"
    with Server(None, target, *flags) as server:
        server.model = "any"

        def text(**fields):
            return server.complete("a", extra_body=fields).choices[0].text

        def expected(**options):
            return plain.generate("a", **{"temperature": 0.8, "seed": 3} | options).text

        assert server.client.models.list().data[0].max_model_len == 200
        assert text(max_tokens=99) == text(n_predict=-1) == expected(max_tokens=20)
        assert text(n_predict=9, repeat_penalty=2) == expected(max_tokens=9, repetition_penalty=2)
        assert text(temperature=0) == expected(max_tokens=16, temperature=0)
        held = expected(max_tokens=16, grammar=GBNF)
        assert text(grammar=GBNF) == text(structured_outputs={"grammar": GBNF}) == held
        assert set(held) <= set("0123456789,(}") and held.count(",") == 2
        for fields, cause in [
            ({"grammar": "root ::= ("}, "GBNF"),
            ({"think": True}, "reasoning_effort"),
        ]:
            with pytest.raises(Exception, match=cause):
                text(**fields)
