"""What agents need of the three chat routes."""

import json
import logging
import time

import anthropic
import openai
import pydantic_core
import pytest
from support.serving import HELLO
from support.templates import BY_SYNTAX, scripted, source_of

from draftline.errors import UsageError
from draftline.server import responses
from draftline.text.formats.lark_pattern import pattern_of
from draftline.text.formats.reader import Call

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
VALUE = {"text": 'say "é"\n' * 12}
PATCH = """start: "*** Begin" LF change+ "*** End" LF?
change: ("+" | "-") /(.*)/ LF -> line
    | "@@" [" " NAME] LF  // where
NAME: /\\w+/
%import common.LF
"""


@pytest.fixture
def model(tmp_path):
    return scripted(tmp_path, source_of("qwen3"))


@pytest.fixture
def http(model):
    with model.client() as client:
        yield client


def clients(http):
    options = {"api_key": "none", "http_client": http, "max_retries": 0}
    return (
        openai.OpenAI(base_url="http://testserver/v1", **options),
        anthropic.Anthropic(base_url="http://testserver", **options),
    )


def last_prompt(model):
    return model.inputs.tokenizer.decode(model.model.prompt, skip_special_tokens=False)


def streamed_arguments(model, http, text, limit=2000):
    """For each route, the pieces of a call's arguments and how the answer ended."""
    client, messages_client = clients(http)
    model.say(text)
    tool = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
    options = {"model": "any", "temperature": 0, "stream": True}
    chunks = [
        *client.chat.completions.create(messages=HELLO, tools=[tool], max_tokens=limit, **options)
    ]
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert [call.function.name for call in calls] == ["f"] + [None] * (len(calls) - 1)
    yield [call.function.arguments for call in calls], chunks[-1].choices[0].finish_reason
    tool = {"type": "function", "name": "f", "parameters": SCHEMA}
    events = [
        *client.responses.create(input=HELLO, tools=[tool], max_output_tokens=limit, **options)
    ]
    (item,) = (item for item in events[-1].response.output if item.type == "function_call")
    yield [event.delta for event in events if event.type.endswith("arguments.delta")], item.status
    del options["temperature"]
    tool = {"name": "f", "input_schema": SCHEMA}
    events = [
        *messages_client.messages.create(messages=HELLO, tools=[tool], max_tokens=limit, **options)
    ]
    deltas = [event.delta for event in events if event.type.endswith("_delta")]
    yield (
        [delta.partial_json for delta in deltas if hasattr(delta, "partial_json")],
        deltas[-1].stop_reason,
    )


@pytest.mark.parametrize("name", BY_SYNTAX.values())
def test_arguments_stream_on_every_route(name, tmp_path):
    model = scripted(tmp_path, source_of(name), thinking=False)
    model.draft(3)
    text = model.inputs.prompts.format.calls.write([Call("f", VALUE)])
    with model.client() as http:
        pieces, endings = zip(*streamed_arguments(model, http, text), strict=True)
    assert all(len(own) > 20 and json.loads("".join(own)) == VALUE for own in pieces)
    assert endings == ("tool_calls", "completed", "tool_use")


def test_the_arguments_of_a_call_that_is_cut_off_are_never_valid(model, http):
    text = model.inputs.prompts.format.calls.write([Call("f", VALUE)])
    pieces, endings = zip(*streamed_arguments(model, http, text, limit=90), strict=True)
    assert endings == ("length", "incomplete", "max_tokens")
    for own in pieces:
        with pytest.raises(ValueError, match="Expecting"):
            json.loads("".join(own))
        assert pydantic_core.from_json("".join(own), allow_partial=True) == {"text": None}
    body = {"input": HELLO, "tools": [{"type": "function", "name": "f"}], "max_output_tokens": 90}
    model.say(text)
    (item,) = http.post("/v1/responses", json=body).json()["output"]
    assert (item["type"], item["status"]) == ("message", "incomplete")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder"])
def test_a_custom_tool_s_grammar_is_enforced_and_its_input_streams(name, tmp_path):
    model, patch = (
        scripted(tmp_path, source_of(name)),
        '*** Begin\n@@ f\n-a = "1"\r\n+a = \\2\n*** End',
    )
    grammar = {"type": "grammar", "syntax": "lark", "definition": PATCH}
    options = {"input": HELLO, "tools": [{"type": "custom", "name": "patch", "format": grammar}]}
    with model.client() as http:
        for written in patch, patch.replace("Begin", "Start"):
            model.say(model.inputs.prompts.format.calls.write([Call("patch", {"input": written})]))
            events = [*clients(http)[0].responses.create(model="any", stream=True, **options)]
            pieces = [event.delta for event in events if event.type.endswith("input.delta")]
            assert "".join(pieces) == events[-1].response.output[0].input == patch
            assert len(pieces) > 20
        grammar["definition"] = 'start: "(" start? ")"'
        assert "recursive" in http.post("/v1/responses", json=options).json()["error"]["message"]


@pytest.mark.parametrize("grammar", ["start: A\n%ignore WS", 'start: "a"~3', 'start: "\\q"', ""])
def test_a_grammar_that_is_no_pattern_is_refused(grammar):
    with pytest.raises(UsageError):
        pattern_of(grammar)


def test_an_image_is_refused_only_in_the_latest_message(model, http):
    later = [{"role": "assistant", "content": "Hm."}, *HELLO]
    for route, key, image in (
        ("/v1/chat/completions", "messages", {"type": "image_url", "image_url": {"url": "a"}}),
        ("/v1/responses", "input", {"type": "input_image", "image_url": "a"}),
        ("/v1/messages", "messages", {"type": "image", "source": {}}),
    ):
        shown = {"role": "user", "content": [image]}
        refusal = http.post(route, json={key: [*HELLO, shown]})
        assert refusal.status_code == 400 and f"type {image['type']}," in refusal.text
        for rest in later, HELLO:
            model.say("")
            assert http.post(route, json={key: [shown, *rest]}).status_code == 200
            assert f"[{image['type']}: not shown" in last_prompt(model)


def test_tools_that_the_client_runs(model, http):
    tools = [
        {"type": "bash_20250124", "name": "bash"},
        {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
        {"type": "web_search_20250305", "name": "web_search"},
    ]
    reply = http.post("/v1/messages", json={"messages": HELLO, "tools": tools, "top_k": 0}).json()
    assert reply["ignored_fields"] == ["tools.web_search_20250305"]
    assert '"name": "bash"' in last_prompt(model) and "old_str" in last_prompt(model)
    for route, key, kind in (
        ("/v1/messages", "messages", "computer_20250124"),
        *(("/v1/responses", "input", kind) for kind in ("shell", "apply_patch")),
    ):
        refusal = http.post(route, json={key: HELLO, "tools": [{"type": kind}]})
        assert refusal.status_code == 400 and f"tools.{kind} is not supported" in refusal.text


def test_items_of_other_kinds_and_a_failed_result_are_shown(model, http):
    items = [
        *HELLO,
        {"type": "web_search_call", "id": "a", "action": {"query": "q"}},
        {"type": "apply_patch_call", "call_id": "c", "operation": {"path": "main.py"}},
        {
            "type": "apply_patch_call_output",
            "call_id": "c",
            "status": "failed",
            "output": "no file",
        },
        {"type": "shell_call_output", "call_id": "d", "output": [{"stdout": "listed"}]},
        {"type": "compaction", "encrypted_content": "..."},
    ]
    reply = http.post("/v1/responses", json={"input": items, "tools": [{"type": "web_search"}]})
    assert "tools.web_search" in reply.json()["ignored_fields"]
    for text in "[web_search_call:", "main.py", "Error: no file", "listed", "[compaction:":
        assert text in last_prompt(model)


def test_text_is_shown_whatever_holds_it(model, http):
    def text(words):
        return [{"type": "text", "text": words}]

    blocks = [
        {"type": "compaction", "content": "one"},
        {"type": "search_result", "content": text("two")},
        {"type": "document", "source": {"type": "content", "content": text("three")}},
    ]
    calls = [
        {"type": "custom", "custom": {"name": "f", "input": "two"}},
        {"function": {"name": None}},
    ]
    messages = [
        {"role": "assistant", "content": "one ends with `</think>`", "tool_calls": calls},
        {"role": "tool", "content": {"three": 3}},
    ]
    items = [
        {"type": "mcp_call", "name": "f", "output": "one"},
        {"type": "tool_search_output", "tools": [{"name": "two"}]},
        {"type": "agent_message", "content": text("three")},
    ]
    for route, body in {
        "/v1/messages": {"messages": [{"role": "user", "content": blocks}]},
        "/v1/chat/completions": {"messages": [*HELLO, *messages]},
        "/v1/responses": {"input": [*HELLO, *items]},
    }.items():
        model.say("")
        assert http.post(route, json=body).status_code == 200
        assert all(word in last_prompt(model) for word in ("one", "two", "three"))


def test_a_thinking_budget_on_every_route(model, http):
    for route, body in {
        "/v1/chat/completions": {"messages": HELLO, "thinking_token_budget": 7},
        "/v1/responses": {"input": HELLO, "thinking_token_budget": 7},
        "/v1/messages": {"messages": HELLO, "thinking": {"type": "enabled", "budget_tokens": 7}},
    }.items():
        model.say("<think>" + "x" * 9 + "y" * 20)
        reply = http.post(route, json=body).text
        assert '"xxxxxxx"' in reply and "yyyy" in reply and "ignored_fields" not in reply


def test_a_strict_response_format_is_enforced_or_refused(http):
    schema = {"schema": {"type": "array", "uniqueItems": True}, "strict": True}
    body = {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": schema}}
    refusal = http.post("/v1/chat/completions", json=body)
    assert refusal.status_code == 400 and "uniqueItems" in refusal.text


def test_responses_sends_events_throughout_a_long_prefill(model, http, monkeypatch):
    forward = model.model.forward
    monkeypatch.setattr(responses, "KEEP_ALIVE_SECONDS", 0.05)
    monkeypatch.setattr(model.model, "forward", lambda *given: time.sleep(0.5) or forward(*given))
    events = [*clients(http)[0].responses.create(model="any", input="Hello", stream=True)]
    assert [event.type for event in events[:3]] == ["response.created"] + [
        "response.in_progress"
    ] * 2
    assert [event.sequence_number for event in events] == [*range(len(events))]


def test_the_log_has_an_id_the_arrival_and_the_reason_for_a_refusal(model, caplog):
    with caplog.at_level(logging.INFO), model.client() as http:
        long = [{"role": "user", "content": "secret " * 5000}]
        reply = http.post("/v1/chat/completions", json={"messages": long})
    words = "This model's maximum context length is 20000 tokens"
    assert words in reply.json()["error"]["message"] and "secret" not in caplog.text
    own = f"id={reply.headers['x-request-id']}"
    assert f"event=arrived {own}" in caplog.text and f'{own} reason="{words}' in caplog.text
    assert "the context is 20000 tokens, and the KV budget" in caplog.text
