"""Structured output: valid, and the same with any draft."""

import json

import jsonschema
import pytest
from support.drafters import Oracle
from support.recording import as_on_a_gpu
from support.reference import on_torch

from draftline import LLM, UsageError

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 3},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["red", "초록", "</s>"]}},
}
SAMPLING = [{}, {"temperature": 1.5, "seed": 4, "top_k": 30}]


def formatted(schema=SCHEMA):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize("length", range(1, 9))
@pytest.mark.parametrize("sampling", SAMPLING)
def test_drafts_spoiled_at_each_place(target, plain, length, sampling):
    options = formatted() | sampling | {"logprobs": 1}
    expected = plain.generate("a", speculate=False, **options)
    jsonschema.validate(json.loads(expected.text), SCHEMA)
    assert expected.finish_reason == "stop"
    oracle = Oracle(expected.token_ids)
    llm = LLM(target, draft=oracle, draft_tokens=length)
    for oracle.wrong in (None, *range(length)):
        assert llm.generate("a", **options) == expected


@pytest.mark.parametrize("verifier", ["coupled", "rejection"])
def test_sampled_trees_stay_valid(target, draft, verifier, caplog):
    llm = LLM(target, draft=[draft, "lookup"], tree_nodes=9, verifier=verifier)
    for result in llm.generate_batch(["a"] * 10, temperature=1, **formatted()):
        jsonschema.validate(json.loads(result.text), SCHEMA)
    assert "failed" not in caplog.text


@pytest.mark.parametrize("sampling", SAMPLING)
def test_all_nodes_at_once_as_on_a_gpu(target, draft, sampling):
    llm = on_torch(target, draft=[draft, "lookup"], tree_nodes=9)
    expected = llm.generate("a", speculate=False, **formatted(), **sampling)
    as_on_a_gpu(llm._runtime.engine.target)
    assert llm.generate("a", **formatted(), **sampling) == expected


def test_forced_tokens_are_drafts_that_never_miss(target):
    llm = LLM(target, draft=None, draft_tokens=8)
    chunks = list(llm.stream("a", **formatted({"const": {"fixed": "a long and settled value"}})))
    assert json.loads("".join(chunk.text for chunk in chunks)) == {
        "fixed": "a long and settled value"
    }
    assert chunks[-1].stats.acceptance == 1
    assert chunks[-1].stats.tokens_per_pass > 7
    assert "grammar" in chunks[1].sources


def test_real_weights(smollm):
    llm, messages = (
        LLM(smollm),
        [{"role": "user", "content": "Describe Ann, 31, in a short JSON object."}],
    )
    result = llm.chat(messages, **formatted())
    jsonschema.validate(json.loads(result.text), SCHEMA)
    assert result == llm.chat(messages, speculate=False, **formatted())
    assert isinstance(
        json.loads(
            llm.generate('As JSON: {"x": 1}. Again: ', response_format={"type": "json_object"}).text
        ),
        dict,
    )
    assert (
        json.loads(
            llm.chat(messages, **formatted({"type": "integer", "maximum": 999, "minimum": 0})).text
        )
        >= 0
    )


@pytest.mark.parametrize(
    "schema", [{"type": "colour"}, {"minimum": 2, "maximum": 1, "type": "integer"}, {"enum": {1}}]
)
def test_a_schema_that_cannot_be_enforced(plain, schema):
    with pytest.raises(UsageError, match="schema"):
        plain.stream("a", **formatted(schema))
