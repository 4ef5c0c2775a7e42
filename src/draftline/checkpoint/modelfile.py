"""What an Ollama model sets for every request, unless the request sets it itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from draftline import checks
from draftline.errors import ModelError, UsageError
from draftline.logger import log
from draftline.sampling.params import SamplingParams
from draftline.text.chat import Message, checked_messages

_PENALTIES = {"repeat_penalty": "repetition_penalty"}
_PENALTIES |= {name: name for name in ("presence_penalty", "frequency_penalty")}
OPTION_NAMES = _PENALTIES | {"num_predict": "max_tokens"}
OPTION_NAMES |= {name: name for name in ("temperature", "top_k", "top_p", "min_p", "seed", "stop")}
_UNSET_BELOW = {"num_predict": 1, "top_k": 1, "seed": 0, "num_ctx": 1, "repeat_penalty": 0.01}
NOT_IMPLEMENTED = {"mirostat": 0, "typical_p": 1, "tfs_z": 1}  # and the values that are off


def parameters_in_force(given: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out those of Ollama's parameters whose values mean that they are not set."""
    return {
        name: value
        for name, value in given.items()
        if not (type(value) in (int, float) and value < _UNSET_BELOW.get(name, value))
        and not (name in _PENALTIES and given.get("repeat_last_n") == 0)
    }


@dataclass(frozen=True)
class Modelfile:
    messages: Sequence[Message] = ()
    """Every conversation begins with these. Its own system message replaces theirs."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `SamplingParams`."""
    max_context: int | None = None

    @classmethod
    def of(cls, model: str, system: str, messages: Any, given: Mapping[str, Any]) -> "Modelfile":
        """`given` are the parameters, under Ollama's names."""
        given = parameters_in_force(given)
        for name, off in NOT_IMPLEMENTED.items():
            if given.get(name, off) != off:
                log.warning("%s sets %s, which is not implemented and is left out", model, name)
        options = {}
        for name, option in OPTION_NAMES.items():
            if name in given:
                try:
                    options[option] = getattr(SamplingParams(**{option: given[name]}), option)
                except UsageError as error:
                    log.warning("%s sets %s, which is left out: %s", model, name, error)
        try:
            length = given.get("num_ctx") and checks.whole("num_ctx", given["num_ctx"], 2)
            opening = checked_messages(messages) if messages else []
        except UsageError as error:
            raise ModelError(
                f"the Modelfile of {model} cannot be used ({error}); make a corrected copy with "
                "`ollama create`"
            ) from error
        return cls(
            [{"role": "system", "content": system}] * bool(system) + opening, options, length
        )
