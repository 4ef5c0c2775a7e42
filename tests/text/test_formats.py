"""Tool calls and reasoning under real chat templates, which the trl package has copies of."""

import json

import jsonschema
import pytest
from support.scripted import Scripted
from support.templates import scripted, source_of
from support.tiny import TEMPLATE, write_model
from transformers.utils.chat_template_utils import render_jinja_template

from draftline import LLM, UsageError
from draftline.text.conversation import Conversation
from draftline.text.formats.reader import Call

LAMP = {
    "type": "object",
    "properties": {
        "colour": {"type": "string", "enum": ["red", "blue"], "description": "Hue"},
        "level": {"type": "integer", "description": "Brightness"},
        "room": {"type": "string", "description": "Where"},
        "times": {"type": "array", "items": {"type": "boolean"}, "description": "When"},
    },
    "required": ["level", "room"],
    "additionalProperties": False,
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "set-lamp", "description": "Lights", "parameters": LAMP},
    },
    {
        "type": "function",
        "function": {
            "name": "now",
            "description": "Time",
            "parameters": {"type": "object", "properties": {}},
        },
    },
]
CALLS = [Call("set-lamp", {"level": 2, "room": "101", "times": [True, False]}), Call("now", {})]
ASK = [{"role": "user", "content": "Lights, please"}]

# Each template, its syntax, and whether it shows tools and two calls by itself.
TEMPLATES = {
    "qwen2_5": ("Hermes", True),
    "qwen3": ("Hermes", True),
    "qwen3_5_think": ("QwenXml", True),
    "qwen3_coder": ("QwenXml", True),
    "glm4moe": ("Glm", True),
    "gemma4": ("Gemma", True),
    "mistral_medium_3_5": ("Mistral", True),
    "lfm2_2_5_v2": ("Pythonic", True),
    "lfm2": ("Pythonic", False),
    "llama3_2": ("Llama", False),
    "gptoss": ("Harmony", False),
    "phi4_mini": ("JsonList", False),
    "deepseek_r1_distill": ("DeepSeek", False),
    "ibm-granite/granite-3.1-1b-a400m-instruct": ("JsonList", False),
    "HuggingFaceTB/SmolLM3-3B": ("Hermes", False),
    **dict.fromkeys(["gemma3", "llama3", "mistral", "phi3", "phi4", "smollm2"], ("Hermes", False)),
}


def prompt_of(model, messages, **options):
    return model.inputs.prompts.build(Conversation.of(messages, options))


def thought(model, **options):
    """Reasoning as the model would write it here, or none."""
    reasoning, prompt = model.inputs.prompts.format.reasoning, prompt_of(model, ASK, **options)
    if not prompt.may_reason:
        return ""
    return reasoning.opener * (prompt.state != "reasoning") + f"Dark. So.{reasoning.closer}"


def by_transformers(source, messages, **variables):
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    return render_jinja_template([messages], TOOLS, chat_template=source, **tokens, **variables)[0][
        0
    ]


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_two_calls_round_trip(name, special, tmp_path):
    (syntax_name, is_complete), source = TEMPLATES[name], source_of(name)
    model = scripted(tmp_path, source, special)
    syntax = model.inputs.prompts.format.calls
    assert syntax.name == syntax_name
    text = syntax.write(CALLS)
    if is_complete:  # then the model writes what its template does
        made = [
            {"type": "function", "id": f"abcdefgh{at}", "function": call._asdict()}
            for at, call in enumerate(CALLS)
        ]
        whole = by_transformers(
            source, [*ASK, {"role": "assistant", "content": "", "tool_calls": made}]
        )
        text = whole[whole.index(syntax.openers[0], whole.index("Lights, please")) :]
        text = text[: text.rindex(syntax.closer or "}") + len(syntax.closer or "}")]
    text, results = thought(model, tools=TOOLS) + text, []
    for length in (0, 1, 2, 3, 8):
        model.draft(length)
        results.append(model.chat(text, ASK, tools=TOOLS, stop="."))
        assert [(call.name, call.arguments) for call in results[-1].tool_calls] == CALLS
        assert results[-1].reasoning_content == ("Dark. So." if "Dark" in text else "")
        assert (results[-1].content, results[-1].text) == ("", results[0].text)

    result = results[0]
    answers = [
        {"role": "tool", "content": f"result {call.name}", "tool_call_id": call.id}
        for call in result.tool_calls
    ]
    history = [*ASK, result.message, *answers]
    prompt = prompt_of(model, history, tools=TOOLS).text
    assert "Brightness" in prompt and "result set-lamp" in prompt and "result now" in prompt
    assert "101" in prompt[prompt.index("Lights, please") :]
    if is_complete:
        assert prompt == by_transformers(source, history, add_generation_prompt=True)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_forced_call_follows_the_reasoning_and_fits_its_schema(name, tmp_path):
    model = scripted(tmp_path, source_of(name))
    options = {"tools": TOOLS, "tool_choice": {"function": {"name": "set-lamp"}}}
    reasoning, syntax = thought(model, **options), model.inputs.prompts.format.calls
    result = model.chat(reasoning + syntax.write(CALLS[:1]), ASK, **options)
    assert [(call.name, call.arguments) for call in result.tool_calls] == CALLS[:1]
    assert bool(result.reasoning_content) == bool(reasoning)

    bounded = json.loads(json.dumps(TOOLS[:1]))
    properties = bounded[0]["function"]["parameters"]["properties"]
    properties["room"]["maxLength"] = properties["times"]["maxItems"] = properties["level"][
        "maximum"
    ] = 3
    properties["level"]["minimum"] = 0
    for seed in range(3):
        options = {
            "tools": bounded,
            "tool_choice": options["tool_choice"],
            "reasoning_effort": "none",
        }
        (call,) = model.chat("", ASK, temperature=100, seed=seed, **options).tool_calls
        jsonschema.validate(call.arguments, bounded[0]["function"]["parameters"])


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_message_reaches_the_prompt(name, tmp_path):
    model = scripted(tmp_path, source_of(name))
    call = {
        "id": "call_" + "a" * 24,
        "function": {"name": "now", "arguments": '{"zone": "text 9"}'},
    }
    roles = ["system", "system", "user", "user", "assistant", "system", "user", "assistant", "tool"]
    messages = [{"role": role, "content": f"text {at}"} for at, role in enumerate(roles)]
    messages[-2]["tool_calls"], messages[-1]["tool_call_id"] = [call], call["id"]
    prompt = prompt_of(model, messages, tools=TOOLS).text
    assert [at for at in range(10) if f"text {at}" not in prompt] == []


@pytest.mark.parametrize(
    "name",
    [
        "qwen3",
        "qwen3_5_think",
        "gemma4",
        "deepseek_r1_distill",
        "mistral_medium_3_5",
        "HuggingFaceTB/SmolLM3-3B",
    ],
)
def test_thinking_is_one_switch(name, tmp_path):
    source = source_of(name)
    model, silent = (
        scripted(tmp_path / "a", source),
        scripted(tmp_path / "b", source, thinking=False),
    )
    on, off = (prompt_of(model, ASK, reasoning_effort=effort) for effort in ("medium", "none"))
    assert on.may_reason and not off.may_reason and on.text != off.text
    assert (prompt_of(silent, ASK), prompt_of(silent, ASK, reasoning_effort="medium")) == (off, on)


def test_the_nearest_effort_that_a_template_takes(tmp_path):
    model = scripted(tmp_path, source_of("gptoss"))
    for effort, nearest in {"none": "low", "high": "high", "max": "high"}.items():
        assert f"Reasoning: {nearest}" in prompt_of(model, ASK, reasoning_effort=effort).text


def test_the_channels_of_gpt_oss(tmp_path):
    model = scripted(tmp_path, source_of("gptoss"))
    final = thought(model) + '<|channel|>final<|message|>{"a": 1}'
    for options in ({}, {"response_format": {"type": "json_object"}}):
        result = model.chat(final, ASK, **options)
        assert (result.reasoning_content, result.content) == ("Dark. So.", '{"a": 1}')
    as_in_history = thought(model) + " to=functions.now<|channel|>commentary json<|message|>{}"
    assert model.chat(as_in_history, ASK, tools=TOOLS).tool_calls[0].name == "now"


def test_an_id_for_a_template_that_wants_nine_characters(tmp_path):
    source = (
        "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
        "{{ raise_exception('id') if c.id | length != 9 }}[TOOL_CALLS]{{ c.function }}<{{ c.id }}>"
        "{% endfor %}{% if m.role == 'tool' %}<{{ m.tool_call_id }}>{% endif %}{% endfor %}"
    )
    model = scripted(tmp_path, source)
    result = model.chat('[TOOL_CALLS][{"name": "now", "arguments": {}}]', ASK, tools=TOOLS)
    answer = {"role": "tool", "content": "5", "tool_call_id": result.tool_calls[0].id}
    prompt = prompt_of(model, [*ASK, result.message, answer], tools=TOOLS).text
    assert prompt.count(prompt[-11:]) == 2


def test_a_message_that_the_template_drops_is_refused(tmp_path):
    model = scripted(tmp_path, source_of("phi3"))
    with pytest.raises(UsageError, match="leave out message 1, whose role is 'document'"):
        model.llm.chat([*ASK, {"role": "document", "content": "Text"}])


def test_the_fields_about_the_content_mean_the_content(tmp_path):
    model = scripted(tmp_path, source_of("qwen3"))
    result = model.chat("<think>\nA. B.\n</think>\n\nC. D.", ASK, stop=".")
    assert (result.reasoning_content, result.content, result.text) == (
        "A. B.",
        "C",
        "\nA. B.\n\n\nC",
    )
    result = model.chat(
        '<think>A.</think>\n\n{"a": 1}', ASK, response_format={"type": "json_object"}
    )
    assert (result.reasoning_content, result.text) == ("A.", '{"a": 1}')
    result = model.chat("<think>\nIt is 17 degrees.", ASK)
    assert (result.reasoning_content, result.content) == ("", "It is 17 degrees.")


def test_a_generic_call_is_held_by_a_grammar_and_an_own_one_is_drafted(tmp_path):
    wrong = 'So <tool_call>\n{"name": "nah", "arguments": {}}\n</tool_call>'
    generic = scripted(tmp_path / "a", source_of("smollm2")).chat(wrong, ASK, tools=TOOLS[1:])
    assert (generic.content[:2], generic.tool_calls[0].name) == ("So", "now")
    model = scripted(tmp_path / "b", source_of("qwen2_5"))
    model.draft(8, knows_the_script=False)
    assert model.chat(wrong, ASK, tools=TOOLS).tool_calls[0].name == "nah"
    stats = model.chat(model.inputs.prompts.format.calls.write(CALLS), ASK, tools=TOOLS).stats
    assert stats.accepted_tokens > 40


def test_where_templates_are_found(tmp_path):
    folder = write_model(tmp_path / "model")
    (folder / "chat_template.jinja").write_text("usual {{ messages[0].content }}")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(
        "own {{ tools }} {{ messages }} <tool_call>"
    )
    llm = LLM(folder, draft=None)
    assert prompt_of(llm._runtime, ASK).text == "usual Lights, please"
    assert prompt_of(llm._runtime, ASK, tools=TOOLS).text.startswith("own [")
    (given := tmp_path / "given.jinja").write_text("\ufeffgiven {{ messages[0].content }}")
    llm = LLM(folder, draft=None, chat_template=given)
    assert prompt_of(llm._runtime, ASK).text == "given Lights, please"


def test_a_row_of_a_batch_takes_tools(target, tmp_path, command):
    row = {"prompt": "Time?", "tools": [{"function": {"name": "now"}}], "tool_choice": "required"}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    command("batch", tmp_path / "rows.jsonl", "-o", tmp_path / "out.jsonl", "-m", target)
    (call,) = json.loads((tmp_path / "out.jsonl").read_text())["message"]["tool_calls"]
    assert call["function"] == {"name": "now", "arguments": {}}


def test_what_smollm3_needs_to_see_of_its_own_calls(tmp_path):
    model = scripted(tmp_path, source_of("HuggingFaceTB/SmolLM3-3B"))
    call = model.inputs.prompts.format.calls.write(CALLS[1:])
    result = model.chat(f"<think>Dark.</think>{call}", ASK, tools=TOOLS)
    history = [*ASK, result.message, {"role": "tool", "content": "5"}]
    prompt = prompt_of(model, history, tools=TOOLS).text
    assert f"<think>\nDark.\n</think>\n{call}" in prompt and "<tool_response>\n5\n" in prompt


def test_an_impossible_schema_loosens_its_own_tool_alone(tmp_path):
    def tool(name, schema, **more):
        parameters = {"type": "object", "properties": {"x": schema}, "required": ["x"]}
        return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}

    model, impossible = Scripted(tmp_path, TEMPLATE), {"$ref": "#/nowhere"}
    tools = [tool("odd", impossible), tool("sound", {"const": 1})]
    for name, expected in (("odd", 7), ("sound", 1)):
        written = model.inputs.prompts.format.calls.write([Call(name, {"x": 7})])
        result = model.chat(written, ASK, tools=tools)
        assert result.tool_calls[0].arguments == {"x": expected}
    with pytest.raises(UsageError, match="schema"):
        model.chat("", ASK, tools=[tool("odd", impossible, strict=True)])
