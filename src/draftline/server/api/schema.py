"""What the request bodies of every wire protocol share. A null counts as absent.

Pydantic collects an error for every bad item in every branch of a union. So here each list stops
at its first, and a mapping is measured before its entries are validated.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, model_validator

from draftline.logger import log
from draftline.server.api.adapter import unshown
from draftline.server.errors import ApiError, unsupported
from draftline.text.conversation import FUNCTION_NAME

_MAX_IGNORED = 32  # names in a reply
_MAX_WARNINGS = 256
_EQUIVALENTS = {
    "think": "use reasoning_effort",
    "format": "use response_format",
    "options": "give each as a field of its own, or use /api/chat",
    "functions": "use tools",
    "function_call": "use tool_choice",
    "chat_template": "start the server with --chat-template",
}

_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]
Stop = Annotated[str, Field(max_length=1000)]
Stops = Annotated[Items[Stop], Field(max_length=64)]
FunctionName = Annotated[str, Field(pattern=FUNCTION_NAME)]

_warned: set[str] = set()


class Model(BaseModel):
    model_config = ConfigDict(strict=True)
    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    """Fields that would change the answer and are not implemented, and values that would not."""

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: Any, info: ValidationInfo) -> Any:
        """Leaves out nulls. The names of unknown fields go to the context."""
        if not isinstance(given, dict):
            return given
        for name, neutral in cls.refused.items():
            if given.get(name) not in (None, *neutral):
                raise unsupported(name, _EQUIVALENTS.get(name, "leave it out"))
        fields = {field.alias or name for name, field in cls.model_fields.items()}
        known = {key: given[key] for key in fields if given.get(key) is not None}
        if info.context is not None and len(known) < len(given):
            prefix = "" if issubclass(cls, Body) else f"{cls.__name__}."
            others = (key for key in given if key not in fields and key not in cls.refused)
            unknown = (key for key in others if given[key] is not None)
            info.context.update(f"{prefix}{key:.100}" for key in islice(unknown, _MAX_IGNORED))
        return known


class ContentPart(Model):
    """A part of a message in either of OpenAI's APIs."""

    type: str
    text: str = ""
    refusal: str = ""
    annotations: Any = None
    logprobs: Any = None

    @property
    def is_text(self) -> bool:
        return self.type.endswith(("text", "refusal"))

    def shown(self) -> str:
        return self.text + self.refusal if self.is_text else unshown(self.type)


def media_in(content: object) -> list[str]:
    """The types of a message's parts that are not text."""
    return [part.type for part in content if not part.is_text] if isinstance(content, list) else []


class Body(Model):
    model: str | None = None

    _ignored: tuple[str, ...] = ()

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        """Validates a parsed body, or raises ApiError."""
        unknown: set[str] = set()
        try:
            body = cls.model_validate(given, context=unknown)
        except ValidationError as error:
            raise _first_fault(error) from None
        return body.ignoring(unknown)

    def ignoring(self, unknown: set[str]) -> Self:
        self._ignored = tuple(sorted({*unknown, *islice(self._unused(), _MAX_IGNORED)}))
        for name in self.ignored:
            if name not in _warned and len(_warned) < _MAX_WARNINGS:
                _warned.add(name)
                log.warning("requests have the field %r, which is ignored", name)
        return self

    @property
    def ignored(self) -> list[str]:
        """What was accepted and has no effect, for the reply to name."""
        return list(self._ignored[:_MAX_IGNORED])

    def _unused(self) -> Iterator[str]:
        return iter(())


def _first_fault(error: ValidationError) -> ApiError:
    """Of the ways that a value fails to be one of several types, the deepest is the telling one."""
    faults = error.errors(include_url=False, include_input=False)
    same_field = [fault for fault in faults if fault["loc"][:1] == faults[0]["loc"][:1]]
    fault = max(
        same_field, key=lambda fault: (len(fault["loc"]), not fault["type"].endswith("_type"))
    )
    location = list(map(str, fault["loc"]))
    # The location also names the branches of unions, which mean nothing to a client.
    steps = [step for step in location if step.isdecimal() or _is_field(step)]
    param = ".".join(steps or location[:1])[:200]
    return ApiError(400, f"{param} is not valid: {fault['msg']}", param)


def _is_field(step: str) -> bool:
    return step.isidentifier() and step.islower() and step not in ("str", "int")
