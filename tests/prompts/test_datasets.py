"""One conversation with two tool calls, as each fine-tuning tool stores it."""

import json

import pytest

from draftline.batch.rows import request_for
from draftline.bench.comparison import checked_inputs
from draftline.prompts.rows import read_prompts, warn_of_unused_fields

FUNCTION = {
    "name": "tide",
    "description": "Gives a port's tide.",
    "parameters": {"type": "object", "properties": {"port": {"type": "string"}}},
}
TOOL = {"type": "function", "function": FUNCTION}
CALLS = [{"name": "tide", "arguments": {"port": port}} for port in ("Brest", "Cork")]
RESULTS = ['{"metres": 6}', '{"metres": 4}']
QUESTION, ANSWER, SYSTEM = "Where is it higher?", "In Brest.", "Be brief."


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def turn(speaker, value):
    return {"from": speaker, "value": value}


EXPECTED = [
    said("system", SYSTEM),
    said("user", QUESTION),
    said(
        "assistant",
        "",
        tool_calls=[
            {"id": f"call_{number}", "type": "function", "function": call}
            for number, call in enumerate(CALLS, 1)
        ],
    ),
    *(said("tool", text, tool_call_id=f"call_{number}") for number, text in enumerate(RESULTS, 1)),
]
WITH_CALLS = {
    "OpenAI": {"messages": [*EXPECTED, said("assistant", ANSWER)], "tools": [TOOL]},
    "OpenAI's DPO": {"input": {"messages": EXPECTED, "tools": [TOOL]}, "preferred_output": []},
    "LLaMA-Factory": {
        "system": SYSTEM,
        "tools": json.dumps([FUNCTION]),
        "conversations": [
            turn("human", QUESTION),
            turn("function_call", json.dumps(CALLS)),
            *(turn("observation", text) for text in RESULTS),
            turn("gpt", ANSWER),
        ],
    },
    "ms-swift": {
        "tools": json.dumps([TOOL]),
        "messages": [
            *EXPECTED[:2],
            *(said("tool_call", json.dumps(call)) for call in CALLS),
            *(said("tool_response", text) for text in RESULTS),
            said("assistant", ANSWER),
        ],
    },
    "Gemini": {
        "systemInstruction": {"role": "system", "parts": [{"text": SYSTEM}]},
        "tools": [
            {"functionDeclarations": [json.loads(json.dumps(FUNCTION).replace("string", "STRING"))]}
        ],
        "contents": [
            {"role": "user", "parts": [{"text": QUESTION}]},
            {
                "role": "model",
                "parts": [
                    {"functionCall": {"name": "tide", "args": call["arguments"]}} for call in CALLS
                ],
            },
            {
                "parts": [
                    {"functionResponse": {"name": "tide", "response": json.loads(text)}}
                    for text in RESULTS
                ]
            },
            {"role": "model", "parts": [{"text": ANSWER}]},
        ],
    },
}


@pytest.fixture
def read(tmp_path):
    def read(*rows):
        (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return read_prompts(tmp_path / "p.jsonl")

    return read


@pytest.mark.parametrize("layout", WITH_CALLS)
def test_tool_calls(read, layout):
    (prompt,) = read(WITH_CALLS[layout])
    assert (prompt.content, prompt.chat_options) == (EXPECTED, {"tools": [TOOL]})


def test_openais_older_function_calls(read):
    messages = [EXPECTED[1], said("assistant", None, function_call=CALLS[0]), said("function", "6")]
    (prompt,) = read({"messages": messages, "functions": [FUNCTION]})
    assert prompt.content[1]["tool_calls"] == EXPECTED[2]["tool_calls"][:1]
    assert prompt.content[2] == said("tool", "6", tool_call_id="call_1")
    assert prompt.chat_options == {"tools": [TOOL]}


def test_every_command_shows_the_model_a_rows_tools(read, plain):
    """xLAM lists a function's parameters with no schema around them."""
    tools = json.dumps([FUNCTION | {"parameters": {"port": {"type": "str"}}}])
    (prompt,) = read({"query": QUESTION, "tools": tools, "answers": json.dumps(CALLS)})
    (tool,) = prompt.chat_options["tools"]
    assert tool["function"]["parameters"]["properties"] == {"port": {"type": "str"}}
    expected = plain.chat([EXPECTED[1]], tools=[tool], max_tokens=1).stats.prompt_tokens
    runtime = plain._runtime
    assert len(request_for(runtime, prompt, {}, raw=False).prompt) == expected
    (given,) = checked_inputs(runtime, [prompt], {}, raw=False)
    assert runtime.generate_batch([given], max_tokens=1)[0].stats.prompt_tokens == expected


CHAT = [said("user", "a"), said("assistant", "b"), said("user", "c")]


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "c", "input": "", "output": "d", "history": [["a", "b"]]},
        {"query": "c", "response": "d", "history": [["a", "b"]]},
        {"conversation": [{"human": "a", "assistant": "b"}, {"human": "c", "assistant": "d"}]},
        {"prompt": CHAT, "completion": [said("assistant", "d")]},
        {"chosen": [*CHAT, said("assistant", "d")], "rejected": [*CHAT, said("assistant", "e")]},
        {"conversations": [turn("human", "a"), turn("gpt", "b"), turn("human", "c")], "tools": ""},
    ],
)
def test_earlier_turns(read, row):
    (prompt,) = read(row)
    assert (prompt.content, prompt.chat_options) == (CHAT, {})


def test_a_final_assistant_message_is_continued_or_counted(read, caplog):
    row = {"messages": CHAT[:2]}
    prompts = read(row, row, row | {"continue_final_message": True})
    assert [prompt.content for prompt in prompts] == [CHAT[:1], CHAT[:1], CHAT[:2]]
    assert prompts[2].chat_options == {"chat_template_kwargs": {"continue_final_message": True}}
    warn_of_unused_fields(prompts)
    assert "final message in 2 of 3 rows" in caplog.text
