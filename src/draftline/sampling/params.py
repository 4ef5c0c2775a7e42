"""What a request asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from draftline import checks
from draftline.errors import UsageError

_RANGES = {
    "temperature": (0, 1000),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}
_WHOLE_RANGES = {
    "top_k": (1,),
    "logprobs": (0,),
    "thinking_token_budget": (0,),
    "prompt_logprobs": (0,),
    "seed": (-(2**63), 2**64 - 1),
}


GenerateOptions = dict[str, Any]
"""Some fields of `SamplingParams`."""


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The options of `LLM.generate` and of the server, checked and turned into plain values."""

    max_tokens: int = 512
    temperature: float = 0
    top_k: int | None = None
    top_p: float = 1
    min_p: float = 0
    seed: int | None = None
    stop: str | Sequence[str] = ()
    logprobs: int | None = None
    logit_bias: Mapping[int, float] | None = None
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    speculate: bool = True
    prediction: str | Sequence[int] | None = None
    response_format: Mapping[str, Any] | None = None
    cache_salt: str = ""
    ignore_eos: bool = False
    min_tokens: int = 0
    stop_token_ids: Sequence[int] = ()
    skip_special_tokens: bool = True
    prompt_logprobs: int | None = None
    regex: str | None = None
    choices: Sequence[str] = ()
    grammar: str | None = None
    thinking_token_budget: int | None = None

    def __post_init__(self) -> None:
        replace = partial(object.__setattr__, self)
        replace("max_tokens", checks.whole("max_tokens", self.max_tokens, 0))
        for name, (low, high) in _RANGES.items():
            replace(name, checks.number(name, getattr(self, name), low, high))
        if self.top_p == 0:
            raise UsageError("top_p must be above 0; for the likeliest token, set temperature to 0")
        for name, span in _WHOLE_RANGES.items():
            if getattr(self, name) is not None:
                replace(name, checks.whole(name, getattr(self, name), *span))
        for name in ("speculate", "ignore_eos", "skip_special_tokens"):
            if not isinstance(value := getattr(self, name), bool):
                raise UsageError(f"{name} must be True or False, not {value!r:.60}")
        for name in ("stop", "choices"):
            replace(name, _strings(name, getattr(self, name)))
        replace("logit_bias", _biases(self.logit_bias))
        texts = {"regex": self.regex or "", "grammar": self.grammar or ""}
        for name, value in (texts | {"cache_salt": self.cache_salt}).items():
            if not isinstance(value, str):
                raise UsageError(f"{name} must be text, not {value!r:.60}")
        checks.whole("min_tokens", self.min_tokens, 0, self.max_tokens)
        if self._forms > 1:
            raise UsageError(
                "a schema, a regex, a grammar and choices each fix the answer; give only one"
            )

    @property
    def _forms(self) -> int:
        return sum(
            map(bool, [self.schema is not None, self.regex is not None, self.choices, self.grammar])
        )

    @property
    def is_structured(self) -> bool:
        return self._forms > 0

    @property
    def is_strict(self) -> bool:
        """Whether a schema that cannot be enforced in full is to be refused."""
        given = (self.response_format or {}).get("json_schema")
        return isinstance(given, Mapping) and given.get("strict") is True

    @property
    def schema(self) -> Mapping[str, Any] | None:
        """The JSON schema that `response_format` asks for."""
        match self.response_format:
            case None | {"type": "text"}:
                return None
            case {"type": "json_object"} as given if len(given) == 1:
                return {"type": "object"}
            case {"type": "json_schema", "json_schema": {"schema": Mapping() as schema}}:
                return schema
        raise UsageError(
            'response_format must be {"type": "json_object"}, or '
            '{"type": "json_schema", "json_schema": {"schema": {...}}}'
        )


def _strings(name: str, value: object) -> tuple[str, ...]:
    strings = () if value is None else (value,) if isinstance(value, str) else value
    if not isinstance(strings, Sequence | set) or not all(
        isinstance(string, str) and (string or name == "choices") for string in strings
    ):
        raise UsageError(f"{name} must be one or more strings, none empty, not {value!r:.60}")
    return tuple(strings)


def _biases(biases: object) -> dict[int, float]:
    if not isinstance(biases, Mapping | None):
        raise UsageError(f"logit_bias must map token ids to numbers, not {biases!r:.60}")
    checked = {}
    for key, bias in (biases or {}).items():
        token = int(key) if isinstance(key, str) and key.isdecimal() else key  # as JSON spells it
        token = checks.whole("a token id in logit_bias", token, 0)
        checked[token] = checks.number(f"logit_bias[{token}]", bias, -100, 100)
    return checked
