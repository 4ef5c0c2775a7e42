"""Random schemas and values in every syntax: a rendered call fits the grammar, and parses and
streams to the same value. DRAFTLINE_CASES sets about how many cases run in all."""

import json
import os
import random
import re
from dataclasses import replace

import jsonschema
import pytest
from support.templates import BY_SYNTAX, scripted, source_of

from draftline import UsageError
from draftline.sampling.params import SamplingParams
from draftline.text.conversation import Conversation, Function
from draftline.text.formats import syntaxes
from draftline.text.formats.reader import Call, Reader
from draftline.text.formats.registry import format_of
from draftline.text.output_parser import OutputParser

CASES = int(os.environ.get("DRAFTLINE_CASES", 600)) // len(BY_SYNTAX)
ASK = [{"role": "user", "content": "Go"}]
PIECES = [*"a <>\"'\\\n\t{}[],:=()é😀", "if a < b", "</", "\\n", "null", "42", "</tool_call>", "  "]
KEYS = ["path", "Name", "a", "ab", "old_str", "x-y", "name", "arguments", "f[x]", "xml:lang"]


def some_text(draw, low=0, high=8):
    return "".join(draw.choices(PIECES, k=high))[: draw.randint(low, high)].ljust(low, "a")


def some_case(draw, definitions, depth):
    """Returns a schema and a value that fits it."""
    match draw.randrange(14 if depth else 10):
        case 0:
            return {"type": "string", "description": "Any"}, some_text(draw, 0, 40)
        case 1:
            return {"type": "string", "minLength": 2, "maxLength": 9}, some_text(draw, 2, 9)
        case 2:
            return {"type": "string", "pattern": r"^v\d+(<|\.\d)?$"}, draw.choice(["v1", "v20<"])
        case 3:
            return {"type": "integer", "minimum": -5, "maximum": 500}, draw.randint(-5, 500)
        case 4:
            return {"type": "number"}, draw.choice([0.5, -3, 1e-07, 2.5e20])
        case 5:
            return {"type": "boolean"}, draw.random() < 0.5
        case 6:
            return {"enum": (values := ["red", "7", "a b", 3, None])}, draw.choice(values)
        case 7:
            return {"anyOf": [{"const": "auto"}, {"type": "integer"}]}, draw.choice(["auto", 42])
        case 8:
            return {"type": ["string", "null"]}, draw.choice([None, "x" + some_text(draw, 0, 90)])
        case 9:
            return {}, draw.choice([1, "plain", [1, "a"], {"k": [None]}, True])
        case 10:
            schema, value = some_case(draw, definitions, depth - 1)
            limits = draw.choice([{}, {"minItems": 1, "maxItems": 3}])
            items = [value] * draw.randint(bool(limits), 3)
            return {"type": "array", "items": schema} | limits, items
        case 11:
            schema, value = some_case(draw, definitions, depth - 1)
            definitions[name := f"part{len(definitions)}"] = schema
            return {"$ref": f"#/$defs/{name}"}, value
        case 12:
            schema, value = some_case(draw, definitions, depth - 1)
            return {"type": "object", "additionalProperties": schema}, dict.fromkeys(
                ["p", "src/q.py"], value
            )
    return some_object(draw, definitions, depth - 1)


def some_object(draw, definitions, depth):
    cases = {
        key: some_case(draw, definitions, depth) for key in draw.sample(KEYS, draw.randint(0, 4))
    }
    required = [key for key in cases if draw.random() < 0.5]
    schema = {"type": "object", "properties": {key: own for key, (own, _) in cases.items()}}
    given = [key for key in cases if key in required or draw.random() < 0.7]
    schema |= {"required": required, "additionalProperties": False}
    return schema, {key: cases[key][1] for key in given}


def some_call(draw):
    schema, value = some_object(draw, definitions := {}, 3)
    if draw.random() < 0.2:
        definitions["Root"], schema = schema, {"$ref": "#/$defs/Root"}
    jsonschema.validate(value, schema := schema | {"$defs": definitions})
    return Function(draw.choice(["f", "read.file", "a-b"]), None, schema, True), value


def tool(function):
    return {"type": "function", "function": function.as_tool()["function"] | {"strict": True}}


def spans_of(format, functions, text, size):
    parser = OutputParser(format, "content", {function.name: function for function in functions})
    starts = range(0, len(text), size)
    return [
        span
        for at in starts
        for span in parser.push(text[at : at + size], last=at + size >= len(text))
    ]


@pytest.fixture(scope="module", params=BY_SYNTAX)
def model(request, tmp_path_factory):
    model = scripted(tmp_path_factory.mktemp("model"), source_of(BY_SYNTAX[request.param]))
    model.format = model.inputs.prompts.format
    assert model.format.calls.name == request.param
    return model


def thought(model):
    """What must come before a call, if the template has opened the reasoning."""
    prompt = model.inputs.prompts.build(Conversation(messages=ASK))
    return model.format.reasoning.closer if prompt.state == "reasoning" else ""


def test_a_rendered_call_fits_its_grammar_and_parses_to_its_value(model):
    for number in range(CASES):
        draw = random.Random(number)
        function, value = some_call(draw)
        text = model.format.calls.write([Call(function.name, value)])
        choice = draw.choice(["auto", "required"])
        conversation = Conversation(messages=ASK, functions=[function], tool_choice=choice)
        (request,) = model.inputs.chat(conversation, SamplingParams())
        tokens = model.inputs.tokenizer.encode(thought(model) + text)
        assert request.sampler.grammar.accepts(tokens), (function, text)
        for size in 1, draw.randint(2, 9), len(text):
            spans = spans_of(model.format, [function], text, size)
            assert [span.call for span in spans if span.kind == "call"] == [(function.name, value)]
            assert json.loads("".join(span.piece for span in spans)) == value
            assert "".join(span.text for span in spans) == text


def test_a_call_streams_to_its_value_at_every_draft_length(model):
    for number in range(max(CASES // 60, 1)):
        function, value = some_call(random.Random(f"{model.format.calls.name} {number}"))
        for length in range(9):
            model.draft(length)
            model.say(thought(model) + model.format.calls.write([Call(function.name, value)]))
            chunks = model.llm.stream(ASK, tools=[tool(function)], max_tokens=5000)
            first, *pieces, last = (part for chunk in chunks for part in chunk.parts)
            assert (first.call.id, first.call.name) == (last.call.id, function.name)
            assert json.loads("".join(part.text for part in pieces)) == last.call.arguments == value


def test_whatever_a_model_writes_under_the_grammar_is_valid(model):
    calls = 0
    model.draft(0)
    for number in range(max(CASES // 20, 3)):
        function, value = some_call(random.Random(number))
        text = model.format.calls.write([Call(function.name, value)])
        options = {"tools": [tool(function)], "tool_choice": {"function": {"name": function.name}}}
        result = model.chat(thought(model) + text, ASK, temperature=7, seed=number, **options)
        is_finite = not re.search(r"\d[eE]\+?\d{3}", result.text)  # or no client could read it
        assert result.tool_calls or result.finish_reason == "length" or not is_finite, result.text
        for call in result.tool_calls:
            jsonschema.validate(call.arguments, function.parameters)
            calls += 1
    assert calls


def test_a_long_argument_streams_as_it_is_written(model):
    function = Function("write", None, {"properties": {"text": {"type": "string"}}})
    text = model.format.calls.write([Call("write", {"text": "a line\n" * 50})])
    spans = spans_of(model.format, [function], text[:-100], 4)
    assert spans[[span.kind for span in spans].index("call_start")].call.name == "write"
    pieces = [span.piece for span in spans if span.piece]
    assert max(map(len, pieces[2:])) < 30 and len("".join(pieces)) > 200
    assert [span.kind for span in spans[-2:]] == ["abandoned", "content"]
    assert "".join(span.text for span in spans) == text[:-100]


def test_a_call_that_is_cut_off_is_read_once(model, monkeypatch):
    syntax, take, held = model.format.calls, Reader.take, []
    markup = f"{syntax.closer} {syntax.openers[0]} </parameter> </arg_value> "
    text = syntax.write([Call("f", {"text": markup * 500})])[:-100]
    monkeypatch.setattr(
        Reader, "take", lambda *given: held.append(len(given[0].text)) or take(*given)
    )
    for size in 3, len(text):
        spans = spans_of(model.format, [Function("f")], text, size)
        assert "".join(span.text for span in spans) == text
    assert max(held) < 300 and len(held) < 4 * len(text)


def test_a_call_to_an_unlisted_function_is_a_call(model):
    text = model.format.calls.write([Call("other", {"n": 1, "text": "a"})])
    (call,) = model.chat(thought(model) + text, ASK, tools=[{"function": {"name": "f"}}]).tool_calls
    assert (call.name, call.arguments) == ("other", {"n": 1, "text": "a"})


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "^(?!a)"}, "pattern"),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_if_it_is_strict(model, schema, named):
    parameters = {"properties": {"x": schema, "n": {"const": 1}}, "required": ["x", "n"]}
    with pytest.raises(UsageError, match=f"the tool f is strict.*{named}"):
        model.chat("", ASK, tools=[tool(Function("f", None, parameters))])
    value = ["a", "a"] if named == "uniqueItems" else "b"
    text = thought(model) + model.format.calls.write([Call("f", {"x": value, "n": 2})])
    loose = Function("f", None, parameters).as_tool()
    (call,) = model.chat(text, ASK, tools=[loose], tool_choice="required").tool_calls
    assert call.arguments == {"x": value, "n": 1}


def test_a_strict_call_is_validated_where_no_grammar_held_it(model):
    function = Function("f", None, {"properties": {"n": {"type": "integer"}}}, strict=True)
    text = model.format.calls.write([Call("f", {"n": "bad"})])
    assert "call" not in [span.kind for span in spans_of(model.format, [function], text, 5)]


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("llama3_1", '<|python_tag|>{"name": "f", "parameters": {"x": "bad"}}'),
        ("llama3_1", 'So: <|python_tag|>{"name": "f", "parameters": {"x": "bad"}}'),
        ("llama3_1", ' \n{"name": "f", "parameters": {"x": "bad"}}'),
        ("gptoss", '<|channel|>analysis to=functions.f code<|message|>{"x": "bad"}'),
        ("gptoss", ' to=functions.f<|channel|>commentary json<|message|>{"x": "bad"}'),
    ],
)
def test_a_strict_call_is_held_after_every_opener(template, text, tmp_path):
    schema = {"properties": {"n": {"const": 5}}, "required": ["n"], "additionalProperties": False}
    model = scripted(tmp_path, source_of(template))
    call, *_ = model.chat(text, ASK, tools=[tool(Function("f", None, schema))]).tool_calls
    assert call.arguments == {"n": 5}


def call_in(syntax, text, schema=None):
    format = replace(format_of(lambda word: False, ()), calls=syntax)
    spans = spans_of(format, [Function("f", None, schema)], text, 1)
    return [span.call.arguments for span in spans if span.kind == "call"]


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        (syntaxes.MISTRAL, '[TOOL_CALLS]f[ARGS]{"s": "print("}")"}'),
        (syntaxes.LLAMA, '{"name": "f", "parameters": {}} is what I would send'),
        (syntaxes.LLAMA, '{"name": "Bob", "age": 3}'),
        (syntaxes.GLM, "A call opens with <tool_call> tags."),
        (syntaxes.GLM, "<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value>"),
        (
            syntaxes.HERMES,
            r'<tool_call>{"name": "f", "arguments": {"s": "C:\new\x64"}}</tool_call>',
        ),
    ],
)
def test_what_may_be_half_of_a_call_or_corrupt_is_no_call(syntax, text):
    assert call_in(syntax, text) == []


def test_other_spellings_that_models_use():
    two = '{"name": "f", "parameters": {}}\n{"name": "f", "parameters": {"a": 1}};'
    assert call_in(syntaxes.LLAMA, two) == [{}, {"a": 1}]
    python = r"""<|tool_call_start|>[f(a='\033[0m', b=r'\d', c=.5, d='''it's''', e=(True, None))]"""
    expected = {"a": "\x1b[0m", "b": r"\d", "c": 0.5, "d": "it's", "e": [True, None]}
    assert call_in(syntaxes.PYTHONIC, python) == [expected]


STRING = {"type": "string"}


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"allOf": [{"properties": {"y": STRING}}, {"properties": {"x": STRING}}]}, "42"),
        ({"properties": {"x": STRING}, "anyOf": [{"properties": {"y": STRING}}]}, "42"),
        ({"properties": {"y": {"anyOf": [STRING]}, "x": {"$ref": "#/properties/y/anyOf/0"}}}, "42"),
        ({"properties": {"x": {"type": ["string", "integer"], "pattern": "^[a-z]+$"}}}, 42),
    ],
)
def test_an_argument_with_no_quotes_is_typed_through_any_schema(schema, expected):
    text = syntaxes.QWEN_XML.write([Call("f", {"x": expected})])
    assert call_in(syntaxes.QWEN_XML, text, schema) == [{"x": expected}]


def test_a_call_that_is_cut_anywhere_has_only_nulls_for_a_client_that_completes_it(model):
    value = {"a": ['x"]', {"b": 1}], "c": "text", "d": {}}
    text = model.format.calls.write([Call("f", value)])
    for end in range(1, len(text)):
        spans = spans_of(model.format, [Function("f")], text[:end], 7)
        if any(span.kind == "abandoned" for span in spans):
            completed = json.loads("".join(span.piece for span in spans) + "}")
            assert {*completed.values()} <= {None}


def test_a_template_with_a_syntax_that_we_lack_is_shown_ours(tmp_path):
    model, tools = scripted(tmp_path, source_of("olmo3_instruct")), [Function("f").as_tool()]
    result = model.chat(
        text := model.inputs.prompts.format.calls.write([Call("f", {})]), ASK, tools=tools
    )
    history = [*ASK, result.message, {"role": "tool", "content": "5"}]
    prompt = model.inputs.prompts.build(Conversation.of(history, {"tools": tools})).text
    assert result.tool_calls and text in prompt and "<function_calls>f(" not in prompt
