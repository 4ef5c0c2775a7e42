"""The Responses and Messages APIs, and vLLM's additions, through their own clients."""

import json
import logging
import time

import anthropic
import numpy as np
import openai
import pytest
from support.scripted import Scripted
from support.serving import HELLO, Server
from support.tiny import EOS, load, native_logits

from draftline.sampling.logprobs import logprob_of
from draftline.server import responses

TEMPLATE = (
    "{{ tools | tojson if tools }}{# <tool_call> <think> #}{% for m in messages %}[{{ m.role }}]"
    "{{ m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}"
    "{% endfor %}{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
    "{{ '<think></think>' if enable_thinking is false }}"
)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


SAID = f"<think>\nRain?\n</think>\n\nI'll look.\n{call('weather', city='Köln')}\n{call('weather')}"


@pytest.fixture(params=[0, 1, 3, 8])
def model(request, tmp_path):
    model = Scripted(tmp_path, TEMPLATE, ["<think>", "</think>", "<tool_call>", "</tool_call>"])
    model.draft(request.param)
    return model


@pytest.fixture
def http(model):
    with model.client(api_keys=("key",), origins=("http://page.test",)) as client:
        client.headers["x-api-key"] = "key"
        yield client


def last_prompt(model):
    return model.inputs.tokenizer.decode(model.model.prompt, skip_special_tokens=False)


def openai_client(http):
    return openai.OpenAI(
        base_url="http://testserver/v1", api_key="key", http_client=http, max_retries=0
    )


def without_ids(items):
    return [
        item.model_dump(
            exclude_none=True, exclude={"id", "call_id", "parsed_arguments"}, warnings=False
        )
        for item in items
    ]


def test_responses(model, http):
    client, tools = (
        openai_client(http),
        [{"type": "function", "name": "weather", "parameters": SCHEMA}],
    )
    ask = {"model": "any", "input": "Weather?", "instructions": "Be brief.", "tools": tools}
    model.say(SAID)
    whole = client.responses.create(**ask)
    assert [item.type for item in whole.output] == [
        "reasoning",
        "message",
        "function_call",
        "function_call",
    ]
    assert (whole.output[0].content[0].text, whole.output_text) == ("Rain?", "I'll look.")
    assert json.loads(whole.output[2].arguments) == {"city": "Köln"}
    assert (whole.status, whole.usage.output_tokens_details.reasoning_tokens) == ("completed", 5)
    with client.responses.stream(**ask) as stream:
        events = list(stream)
        assert without_ids(stream.get_final_response().output) == without_ids(whole.output)
    assert [event.sequence_number for event in events] == [*range(len(events))]
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert without_ids(done) == without_ids(whole.output)

    model.say("Wet.")
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": "rain"}
        for item in whole.output[2:]
    ]
    history = [*HELLO, *(item.model_dump() for item in whole.output), *results]
    history.append({"role": "developer", "content": [{"type": "input_text", "text": "In a word."}]})
    cut = client.responses.create(
        **ask | {"input": history}, reasoning={"effort": "none"}, max_output_tokens=2
    )
    assert (cut.output_text, cut.incomplete_details.reason) == ("We", "max_output_tokens")
    assert "[assistant]Rain?I'll look.{" in last_prompt(model)
    assert last_prompt(model).endswith(
        "[tool]rain[tool]rain[system]In a word.[assistant]<think></think>"
    )
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        client.responses.create(**ask, previous_response_id="resp_1")


def test_the_kinds_of_tool_that_codex_sends(model, http):
    members = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
    tools = [{"type": "web_search"}, {"type": "custom", "name": "patch", "description": "Edits"}]
    tools.append({"type": "namespace", "name": "sky", "description": "d", "tools": members})
    model.say(call("patch", input="*** a") + call("sky__weather"))
    patch, weather = (
        openai_client(http).responses.create(model="any", input="Go", tools=tools).output
    )
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", "*** a")
    assert (weather.namespace, weather.name) == ("sky", "weather")


def test_messages(model, http):
    client = anthropic.Anthropic(base_url="http://testserver", api_key="key", http_client=http)
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    ask = {"model": "any", "system": system, "messages": HELLO, "thinking": {"type": "adaptive"}}
    ask["tools"] = [{"name": "weather", "input_schema": SCHEMA}]
    model.say(SAID)
    whole = client.messages.create(**ask, max_tokens=500)
    thinking, text, first, second = whole.content
    assert (thinking.thinking, text.text, first.input, second.input) == (
        "Rain?",
        "I'll look.",
        {"city": "Köln"},
        {},
    )
    assert whole.stop_reason == "tool_use"
    assert client.messages.count_tokens(**ask).input_tokens == whole.usage.input_tokens
    with client.messages.stream(**ask, max_tokens=500) as stream:
        assert without_ids(stream.get_final_message().content) == without_ids(whole.content)

    model.say(" wet. Very.")
    results = [
        {"type": "tool_result", "tool_use_id": use.id, "content": "rain"} for use in (first, second)
    ]
    ask["messages"] = [
        *HELLO,
        {"role": "assistant", "content": whole.content},
        {"role": "user", "content": results},
    ]
    ask["messages"].append({"role": "assistant", "content": "It is"})
    reply = client.messages.create(**ask, max_tokens=50, stop_sequences=["."])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        " wet",
        "stop_sequence",
        ".",
    )
    assert last_prompt(model).endswith("[tool]rain[tool]rain[assistant]It is")

    image = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    for body, headers, kind in [
        ({"messages": image}, {}, "invalid_request_error"),
        ({"messages": HELLO, "model": "other"}, {}, "not_found_error"),
        ({"messages": HELLO}, {"x-api-key": "wrong"}, "authentication_error"),
    ]:
        error = http.post("/v1/messages", json=body, headers=headers).json()
        assert (error["type"], error["error"]["type"]) == ("error", kind)


def test_a_chat_s_logprobs_and_unclosed_reasoning(model, http):
    chat = openai_client(http).chat.completions
    model.say("<think>\nHm.\n</think>\n\nYes")
    (choice,) = chat.create(model="any", messages=HELLO, logprobs=True).choices
    assert [entry.token for entry in choice.logprobs.content] == ["Y", "e", "s"]
    model.say("<think>\nIt is 17.")
    message = chat.create(model="any", messages=HELLO).choices[0].message
    assert message.content == "It is 17." and not hasattr(message, "reasoning_content")
    deltas = [
        chunk.choices[0].delta for chunk in chat.create(model="any", messages=HELLO, stream=True)
    ]
    assert "".join(delta.content or "" for delta in deltas) == "It is 17."


def test_a_long_prefill_is_kept_alive_and_logged(tmp_path, monkeypatch, caplog):
    model = Scripted(tmp_path, TEMPLATE)
    forward = model.model.forward
    monkeypatch.setattr(responses, "KEEP_ALIVE_SECONDS", 0.05)
    monkeypatch.setattr(model.model, "forward", lambda *given: time.sleep(0.5) or forward(*given))
    with model.client() as http, caplog.at_level(logging.INFO):
        body = {"messages": HELLO, "stream": True, "novel": 1}
        assert http.post("/v1/chat/completions", json=body).text.startswith(": keep-alive\n\n")
        assert http.post("/v1/messages", json=body).text.startswith("event: ping\n")
    assert caplog.text.count("'novel', which is ignored") <= 1 and "Hello" not in caplog.text
    assert "POST /v1/messages status=200" in caplog.text and "generated_tokens=1" in caplog.text


def test_tokens_and_cors(model, http):
    tokens = http.post("/tokenize", json={"messages": HELLO, "add_generation_prompt": False}).json()
    assert (tokens["count"], tokens["max_model_len"]) == (11, 20_000)
    assert http.post("/detokenize", json=tokens).json() == {"prompt": "[user]Hello"}
    assert http.post("/detokenize", json={"tokens": [300]}).status_code == 400
    assert (
        http.post("/tokenize", json={"prompt": "a"}, headers={"x-api-key": ""}).status_code == 401
    )
    assert http.get("/v1/models").json()["data"][0]["max_model_len"] == 20_000
    assert http.get("/version").json()["version"]
    for origin, status in {"http://page.test": 200, "http://other.test": 400}.items():
        headers = {"origin": origin, "access-control-request-method": "POST", "x-api-key": ""}
        assert http.options("/v1/messages", headers=headers).status_code == status


def test_prompt_logprobs(server, target):
    prompt = [*range(30, 250)]
    expected = [
        logprob_of(token, row, 0).logprob
        for token, row in zip(prompt[1:], native_logits(load(target), prompt), strict=False)
    ]
    for max_tokens in (1, 0):  # the second finds the prompt cached
        (choice,) = server.complete(
            prompt, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0
        ).choices
        assert choice.logprobs.token_logprobs[:220] == [None, *expected]
        assert len(choice.logprobs.tokens) == 220 + max_tokens
    (choice,) = server.complete(prompt, extra_body={"prompt_logprobs": 2}).choices
    found = [
        entry[str(token)]["logprob"]
        for token, entry in zip(prompt[1:], choice.prompt_logprobs[1:], strict=True)
    ]
    np.testing.assert_array_equal(found, expected)


def test_the_parameters_of_vllm(server):
    def complete(bias=EOS, **more):
        reply = server.complete("a", max_tokens=9, logit_bias={str(bias): 100}, extra_body=more)
        return reply.usage.completion_tokens, reply.choices[0].text

    assert complete(stop_token_ids=[EOS])[0] == 1
    assert complete(stop_token_ids=[EOS], min_tokens=4)[0] == 5
    assert complete(skip_special_tokens=False) == (9, "</s>" * 9)
    assert complete(guided_choice=["left", "right"], cache_prompt=True)[1] in ("left", "right")
    assert complete(structured_outputs={"regex": r"a/\d"})[1][:2] == "a/"
    assert complete(structured_outputs={"json": {"const": 7}})[1] == "7"
    options = {"logit_bias": {str(EOS): 100}, "max_tokens": 9}
    assert server.chat(**options, extra_body={"ignore_eos": True}).usage.completion_tokens == 9
    assert server.chat(max_tokens=1, extra_body={"novel": 1}).ignored_fields == ["novel"]
    with pytest.raises(openai.BadRequestError, match="use_beam_search"):
        complete(use_beam_search=True)
    assert server.metric("queue_time_seconds_count") and server.metric("request_time_seconds_count")


def test_settings_from_a_file_and_the_environment(target, tmp_path, command):
    (config := tmp_path / "serve.toml").write_text(
        'served-name = ["a", "b"]\nmax_context = 50\nport = 1'
    )
    prelude = "import os; os.environ['DRAFTLINE_MAX_CONTEXT'] = '60'"
    with Server(target, "--config", config, prelude=prelude) as server:
        assert [(entry.id, entry.max_model_len) for entry in server.client.models.list()] == [
            ("a", 60),
            ("b", 60),
        ]
    for text, cause in {
        "prot = 1": "'prot', which is no flag",
        "port = ": "not valid TOML",
        "port = 'x'": "port",
    }.items():
        config.write_text(text)
        status, _, errors = command("serve", "--config", config)
        assert status == 2 and cause in errors
