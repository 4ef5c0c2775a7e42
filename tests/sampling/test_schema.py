"""Schemas as pydantic writes them: a random model's answers must validate."""

import copy
import datetime
import enum
import fractions
import json
import pathlib
import uuid
from contextlib import suppress
from decimal import Decimal
from typing import Annotated, Literal

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field, TypeAdapter

from draftline import UsageError
from draftline.checkpoint.registry import open_checkpoint
from draftline.sampling.grammar import json_rule


class Colour(enum.StrEnum):
    RED, GREEN = "red", "초록"


class Level(enum.IntEnum):
    LOW, HIGH = 1, 2


class Cat(BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    format: bool  # named as a keyword


class Dog(BaseModel, extra="forbid"):
    kind: Literal["dog", "pup"] = "dog"
    format: bool


class Den(BaseModel, extra="forbid"):
    kind: Literal["den"]
    within: list[Annotated["Den | Cat", Field(discriminator="kind")]] = Field(max_length=2)


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
ENFORCED = [
    pathlib.Path,
    pydantic.SecretStr,
    bytes,
    pydantic.Base64Bytes,
    pydantic.Base64UrlBytes,
    pydantic.UUID4,
    pydantic.IPvAnyAddress,
    uuid.UUID,
    datetime.date,
    datetime.datetime,
    datetime.time,
    tuple[fractions.Fraction],
    tuple[bool, Colour],
    dict[Literal["a", "b"], int],
    dict[Literal["a"], dict[Colour, pydantic.UUID4]],
    dict[Level, bool],
    dict[uuid.UUID, bool],
    dict[Annotated[str, Field(min_length=2, max_length=3)], bool],
    Annotated[set[bool], Field(max_length=1)],
    Pet,
    Annotated[Pet | Den, Field(discriminator="kind")],
    dict[Colour, Pet],
    Den,
]


@pytest.fixture(scope="module")
def answers(plain, target):
    """The bias ends strings, arrays and objects soon."""
    tokenizer = open_checkpoint(target).tokenizer
    bias = {tokenizer.token_id(mark): 25 for mark in '"]},'}

    def answers(schema):
        response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
        options = {"response_format": response_format, "logit_bias": bias, "temperature": 10}
        results = [plain.generate("a", seed=seed, **options) for seed in range(16)]
        texts = [result.text for result in results if result.finish_reason == "stop"]
        assert len(texts) > 8 and len(set(texts)) > 1
        return texts

    return answers


@pytest.mark.parametrize("kind", ENFORCED, ids=lambda kind: str(kind)[:50])
def test_answers_validate(answers, kind, caplog):
    adapter = TypeAdapter(kind)
    schema = adapter.json_schema()
    for text in answers(schema):
        adapter.validate_json(text)
    assert schema == adapter.json_schema()
    assert "schema" not in caplog.text


@pytest.mark.parametrize("kind", [set[str], frozenset[Colour], tuple[set[bool], set[Level]]])
def test_sets_are_accepted_and_reported(answers, kind):
    adapter = TypeAdapter(kind)
    json_rule(adapter.json_schema(), unenforced := set())
    assert unenforced == {"uniqueItems"}
    for text in answers(adapter.json_schema()):
        adapter.validate_json(text)


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        (TypeAdapter(pydantic.FilePath).json_schema(), "format file-path"),
        (TypeAdapter(pydantic.Json[int]).json_schema(), "contentSchema"),
        (TypeAdapter(dict[datetime.date, bool]).json_schema(), "propertyNames"),
        ({"type": "object", "propertyNames": {"enum": [*"abc"]}, "maxProperties": 2}, "maxProp"),
        ({"type": "object", "propertyNames": {"enum": [*"abc"]}, "minProperties": 2}, "minProp"),
        ({"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]}, "oneOf"),
    ],
)
def test_what_is_not_enforced_is_named(plain, schema, named, caplog):
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    assert plain.generate("a", max_tokens=1, response_format=response_format).text
    (warning,) = caplog.messages
    assert named in warning


def test_tags_that_overlap_do_not_pass_for_exclusive():
    branches = [{"properties": {"kind": {"enum": tags}}} for tags in (["a", "b"], ["b"])]
    json_rule({"oneOf": branches, "discriminator": {"propertyName": "kind"}}, unenforced := set())
    assert "oneOf" in unenforced.pop()


def test_a_decimal_whose_pattern_looks_ahead(answers, caplog):
    for text in answers({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}):
        TypeAdapter(Decimal).validate_json(text)
    assert "schema" not in caplog.text


def test_values_that_look_like_schemas_are_left_alone(plain):
    value = {"format": "path", "uniqueItems": True, "items": {"propertyNames": {"const": "a"}}}
    response_format = {"type": "json_schema", "json_schema": {"schema": {"const": value}}}
    assert json.loads(plain.generate("a", response_format=response_format).text) == value


def test_a_rewrite_costs_about_what_the_schema_does():
    names, nested = {"enum": [str(index) for index in range(1000)]}, {"type": "null"}
    for _ in range(5):
        nested = {"propertyNames": names, "additionalProperties": nested}
    assert len(json_rule(nested, set())) < 10 * len(json.dumps(nested))
    uses = [{"propertyNames": {"$ref": "#/$defs/names"}}] * 1000
    with pytest.raises(UsageError, match="too large"):
        json_rule({"$defs": {"names": names}, "anyOf": uses}, set())
    with pytest.raises(UsageError, match="without end"):
        json_rule({"oneOf": [{"$ref": "#"}], "discriminator": {"propertyName": "kind"}}, set())


KEYWORDS = (
    "type format pattern propertyNames properties additionalProperties oneOf allOf $ref $defs"
)
KEYWORDS += " discriminator propertyName enum const required uniqueItems maxItems maxProperties a"
VALUES = st.recursive(
    st.sampled_from([None, True, 1, "a", "#", "#/$defs/a", "string", "uuid4"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(KEYWORDS.split()), inner, max_size=4)
    ),
)


@given(st.dictionaries(st.sampled_from(KEYWORDS.split()), VALUES))
def test_a_malformed_schema_raises_nothing_else(schema):
    before = copy.deepcopy(schema)
    with suppress(UsageError):
        json_rule(schema, set())
    assert schema == before
