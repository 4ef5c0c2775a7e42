"""Histories as agents make them, under every real template at hand, get a 200 and are all shown.
DRAFTLINE_CASES sets about how many cases run in all."""

import json
import os
import random
from itertools import count

import pytest
from support.scripted import Scripted
from support.templates import FOLDER, source_of

from draftline.text.chat import ChatTemplate

# Those for training are their twins with masks, and these four take images and no plain text.
_UNFIT = ("_training", "idefics", "llava", "smolvlm")
TEMPLATES = sorted(
    path.stem for path in FOLDER.glob("*.jinja") if not any(word in path.stem for word in _UNFIT)
)
CASES = int(os.environ.get("DRAFTLINE_CASES", 600)) // 200
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
ENDINGS = ["", "", "", " \ud83d", " <think>so", " <tool_call>{", ' "a\\', "\n\n", " <|im_end|>"]


def some_history(draw):
    """Returns events that no protocol spells yet, and the texts that the model must be shown."""
    numbers, marks, events = count(), [], []

    def text(may_be_empty=0.1):
        if draw.random() < may_be_empty:
            return ""
        marks.append(f"text{next(numbers)}x")
        return marks[-1] + draw.choice(ENDINGS)

    def some_call():
        arguments = json.dumps({"path": text(0), "n": None})
        return f"call_{next(numbers)}", arguments[: draw.choice([None, None, None, -9])]

    events.append(("user", text(0)))
    for _ in range(draw.randint(1, 5)):
        calls = [some_call() for _ in range(draw.choice([0, 1, 1, 2]))]
        events.append(("assistant", text(0.5), calls))
        answered = draw.sample(calls, draw.choice([len(calls), draw.randint(0, len(calls))]))
        events += (("result", text(), own, draw.randrange(6)) for own, _ in answered)
        if not answered or draw.random() < 0.3:  # the user interrupts, or a reminder is added
            events += (
                (draw.choice(["user", "user", "system"]), text()) for _ in range(draw.randint(1, 2))
            )
    events = events[draw.choice([0, 0, draw.randrange(len(events))]) :]  # compaction
    events[:0] = [("system", text(0))] * (draw.random() < 0.7)
    return events, [mark for mark in marks if mark in json.dumps(events)]


def as_chat(events):
    def message(kind, text, more=None, variant=None):
        if kind == "result":
            image = [{"type": "image_url", "image_url": {"url": "data:,"}}] * (variant == 0)
            return {
                "role": "tool",
                "tool_call_id": more,
                "content": [{"type": "text", "text": text}, *image],
            }
        calls = [
            {"id": own, "function": {"name": "read", "arguments": given}}
            for own, given in more or ()
        ]
        return {"role": kind, "content": text or None, "tool_calls": calls}

    tool = {"type": "function", "function": {"name": "read", "parameters": SCHEMA}}
    return {"messages": [message(*event) for event in events], "tools": [tool], "max_tokens": 1}


def as_responses(events):
    def items(kind, text, more=None, variant=None):
        if kind == "result":
            image = [{"type": "input_image", "image_url": "data:,"}] * (variant == 0)
            output = {"output": [{"type": "input_text", "text": text}, *image]}
            return [
                {"type": "function_call_output", "call_id": more} | output | {"status": "failed"}
            ]
        calls = [
            {"type": "function_call", "call_id": own, "name": "read", "arguments": given}
            for own, given in more or ()
        ]
        return [{"role": kind, "content": text}, *calls]

    tools = [{"type": "function", "name": "read", "parameters": SCHEMA}]
    return {
        "input": [item for event in events for item in items(*event)],
        "tools": tools,
        "max_output_tokens": 1,
    }


def as_messages(events):
    def message(kind, text, more=None, variant=None):
        blocks = [{"type": "text", "text": text}]
        if kind == "result":
            blocks += [
                {"type": "image", "source": {}},
                {"type": "tool_reference", "tool_name": "t"},
            ][variant:]
            result = {"type": "tool_result", "tool_use_id": more, "is_error": variant == 2}
            return {"role": "user", "content": [result | {"content": blocks}]}
        blocks += (
            {"type": "tool_use", "id": own, "name": "read", "input": {"raw": given}}
            for own, given in more or ()
        )
        return {"role": kind, "content": blocks}

    tools = [{"name": "read", "input_schema": SCHEMA}]
    return {"messages": [message(*event) for event in events], "tools": tools, "max_tokens": 1}


ROUTES = {
    "/v1/chat/completions": as_chat,
    "/v1/responses": as_responses,
    "/v1/messages": as_messages,
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model = Scripted(tmp_path_factory.mktemp("model"), "")
    with model.client() as http:
        yield model, http


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_history_is_refused_for_its_shape(name, served):
    model, http = served
    inputs, named = model.inputs, {"bos_token": "<s>", "eos_token": "</s>"}
    checkpoint, info = model.llm._runtime.target.checkpoint, model.model.info
    inputs.__init__(checkpoint, info, 20_000, "auto", ChatTemplate(name, source_of(name), named))
    for number in range(CASES):
        draw, route = random.Random(f"{name} {number}"), [*ROUTES][number % len(ROUTES)]
        events, marks = some_history(draw)
        model.say("")
        body = json.dumps(ROUTES[route](events))
        reply = http.post(route, content=body, headers={"content-type": "application/json"})
        assert reply.status_code == 200, (reply.text, events)
        prompt = inputs.tokenizer.decode(model.model.prompt, skip_special_tokens=False)
        assert [mark for mark in marks if mark not in prompt] == [], (events, prompt)
