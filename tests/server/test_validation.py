"""A field is used, refused or named as ignored, and a bad body costs one error."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from draftline.server import body as bodies
from draftline.server.api.openai import ChatAdapter, CompletionAdapter
from draftline.server.api.openai_schema import Chat, Completion
from draftline.server.errors import ApiError
from draftline.server.preparation import Preparer

PARTS = [{"type": "text", "text": "a"}]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
TOOL = {"type": "function", "function": {"name": "f", "description": "d", "strict": True}}
COMMON = {
    "stop": ["x"],
    "stream_options": {"include_usage": False},
    "prediction": {"type": "content", "content": PARTS},
    "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
}
VALID = {
    Chat: COMMON
    | {
        "messages": [
            {"role": "user", "content": PARTS, "name": "n"},
            {"role": "assistant", "content": "b", "reasoning_content": "r", "tool_calls": [CALL]},
            {"role": "tool", "content": "c", "tool_call_id": "1"},
        ],
        "tools": [TOOL],
        "tool_choice": "required",
        "logprobs": True,
    },
    Completion: COMMON | {"prompt": ["a"]},
}
# As docs/server.md lists them.
INERT = {
    *("user", "metadata", "store", "service_tier", "safety_identifier"),
    *(
        "prompt_cache_key",
        "prompt_cache_retention",
        "prompt_cache_options",
        "cache_prompt",
        "keep_alive",
    ),
}
WORDS = st.sampled_from(["type", "text", "role", "user", "content", "function", "name", "5", "zz"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


def validated(kind, body):
    return kind.of(bodies.parse(json.dumps(body).encode()))


def request_of(body):
    return (ChatAdapter if isinstance(body, Chat) else CompletionAdapter)(body, "any").request()


def objects_in(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from objects_in(inner)


@pytest.fixture(scope="module")
def preparer(plain):
    return Preparer(plain._runtime)


@settings(max_examples=500)
@given(data=st.data(), kind=st.sampled_from(list(VALID)))
def test_a_change_anywhere_is_taken_or_refused_with_a_400(preparer, data, kind):
    body = json.loads(json.dumps(VALID[kind]))
    for _ in range(data.draw(st.integers(1, 2))):
        place = data.draw(st.sampled_from(list(objects_in(body))))
        names = [*(kind.model_fields if place is body else place), "zz"]
        place[data.draw(st.sampled_from(names))] = data.draw(VALUES)
    try:
        assert preparer.answers(request_of(validated(kind, body)))
    except Exception as error:
        refusal = ApiError.of(error)
        assert refusal.status == 400, repr(error)
        assert "\n" not in refusal.message


@settings(max_examples=200)
@given(data=st.data(), kind=st.sampled_from(list(VALID)), value=VALUES.filter(bool))
def test_an_unknown_field_anywhere_is_used_or_named(data, kind, value):
    body = json.loads(json.dumps(VALID[kind]))
    data.draw(st.sampled_from(list(objects_in(body))))["novel"] = value
    try:
        checked = validated(kind, body)
    except ApiError as error:
        assert "novel" in error.message or "not valid JSON" in error.message
        return
    schema = request_of(checked).options["response_format"]["json_schema"]["schema"]
    assert "novel" in schema or any(name.endswith("novel") for name in checked.ignored)


# A value for each field that is not its default. A new field needs one here.
CHANGES = {
    **dict.fromkeys(
        ["n", "max_tokens", "max_completion_tokens", "top_k", "seed", "top_logprobs"], 2
    ),
    **dict.fromkeys(["temperature", "top_p", "min_p", "repetition_penalty"], 0.5),
    **dict.fromkeys(["presence_penalty", "frequency_penalty"], 0.5),
    **dict.fromkeys(["stop", "cache_salt", "prompt", "suffix"], "z"),
    **dict.fromkeys(["logit_bias", "chat_template_kwargs"], {"1": 1}),  # noqa: RUF024
    **dict.fromkeys(["stream", "echo", "return_progress"], True),
    **dict.fromkeys(["speculate", "parallel_tool_calls"], False),
    "stream_options": {"include_sources": True},
    "response_format": {"type": "json_object"},
    "prediction": {"type": "content", "content": "z"},
    "messages": [{"role": "user"}],
    "tools": [TOOL, TOOL],
    "tool_choice": TOOL,
    "logprobs": {Chat: False, Completion: 2},
    "best_of": 2,
    **dict.fromkeys(["min_tokens", "prompt_logprobs", "thinking_token_budget"], 1),
    **dict.fromkeys(["ignore_eos", "continue_final_message"], True),
    **dict.fromkeys(["skip_special_tokens", "add_generation_prompt", "add_special_tokens"], False),
    "stop_token_ids": [1],
    "reasoning_effort": "low",
    "structured_outputs": {"regex": "z"},
    "guided_json": {"type": "null"},
    "guided_regex": "z",
    "guided_choice": ["z"],
    "guided_grammar": 'root ::= "z"',
    "grammar": 'root ::= "z"',
    "json_schema": {"type": "null"},
    "n_predict": 77,
    "repeat_penalty": 1.7,
    "modalities": ["audio"],
}


@pytest.mark.parametrize("kind", VALID)
def test_every_field_reaches_the_service_or_is_refused(kind):
    for name in kind.model_fields.keys() - INERT - {"model"}:  # the route checks the model
        value = CHANGES[name][kind] if name == "logprobs" else CHANGES[name]
        fixes_the_form = name.startswith(("guided", "structured", "grammar", "json_schema"))
        others = {"response_format": None} if fixes_the_form else {}
        others |= {"stream": True} if name == "return_progress" else {}
        before = request_of(validated(kind, VALID[kind] | others))
        try:
            assert request_of(validated(kind, VALID[kind] | others | {name: value})) != before, name
        except ApiError as error:
            assert name in ("best_of", "modalities")
            assert name in error.message


@pytest.mark.parametrize("kind", VALID)
def test_a_thousand_faults_are_not_all_collected(kind):
    many = dict.fromkeys(map(str, range(5000)), "x")
    assert len(kind.of(VALID[kind] | many).ignored) == 32
    spoiled = [VALID[kind] | {"logit_bias": many}]
    for index, place in enumerate(objects_in(VALID[kind])):
        for name in [key for key, value in place.items() if isinstance(value, list)]:
            for bad in ([1.5] * 200, [[1.5] * 200] * 2):
                spoiled.append(json.loads(json.dumps(VALID[kind])))
                list(objects_in(spoiled[-1]))[index][name] = bad
    if kind is Chat:
        spoiled.append(VALID[kind] | {"modalities": ["audio"] * 200})
    for body in spoiled:
        with pytest.raises(ValidationError) as caught:
            kind.model_validate(body)
        assert caught.value.error_count() <= 4  # one for each branch of a union


def structure(value):
    """Its objects, lists and keys, and its depth."""
    if not isinstance(value, dict | list):
        return 0, 0
    keys, items = (len(value), value.values()) if isinstance(value, dict) else (0, value)
    counts, depths = zip((0, 0), *map(structure, items), strict=True)
    return 1 + keys + sum(counts), 1 + max(depths)


TRICKY = st.text('\\"[]{}:é', max_size=6)


@given(st.recursive(TRICKY, lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner)))
def test_structure_is_counted_exactly_before_parsing(value):
    body = {"value": value}
    data, limits = json.dumps(body).encode(), structure(body)
    for name, limit in zip(("MAX_STRUCTURE", "MAX_NESTING"), limits, strict=True):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(bodies, name, limit)
            assert bodies.parse(data) == body
            patch.setattr(bodies, name, limit - 1)
            patch.delattr(bodies, "from_json")
            with pytest.raises(ApiError, match="over"):
                bodies.parse(data)
