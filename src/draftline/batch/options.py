"""The options that a row sets for itself, as people and spreadsheets write them."""

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from draftline.errors import UsageError
from draftline.prompts.rows import Prompt, warn_of_unused_fields
from draftline.sampling.params import SamplingParams

# Datasets have columns of these names that mean something else.
_NOT_IN_ROWS = "choices", "regex", "grammar", "prompt_logprobs", "skip_special_tokens"
_ROW_OPTIONS = [name for name in SamplingParams.__annotations__ if name not in _NOT_IN_ROWS]

# Fields with which other engines change an answer, and the values that leave it alone.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("n", "best_of", "num_beams", "num_return_sequences"), (1, "1", "1.0")),
    **dict.fromkeys(("bad_words", "images", "videos", "audios"), ([],)),
    "function_call": ("none", "auto"),
    **dict.fromkeys(("echo", "top_logprobs"), (0,)),
    **dict.fromkeys(("suffix", "grammar", "json_schema"), ("",)),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "structured_outputs"), ()),
}

_WHOLE = ("max_tokens", "min_tokens", "top_k", "seed", "logprobs")
_FRACTIONAL = [name for name, kind in SamplingParams.__annotations__.items() if kind is float]
_NUMBER = re.compile(r"[-+]?(\d{1,20}([.,]\d{0,30})?|[.,]\d{1,30})([eE][-+]?\d{1,2})?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def row_options(prompt: Prompt) -> dict[str, Any]:
    fields = prompt.other_fields
    for name, neutral in _UNSUPPORTED.items():
        if name in fields and fields[name] not in neutral:
            raise UsageError(
                f"{name} is not supported in this kind of row; remove or rename it, or write the "
                "rows as an OpenAI Batch API file, which takes what the server does"
            )
    given = {name: fields[name] for name in _ROW_OPTIONS if name in fields}
    return {name: _typed(name, value) for name, value in given.items() if value not in ("", [])}


def warn_of_unused_options(prompts: Iterable[Prompt]) -> None:
    """An API request's fields are checked as the server checks them."""
    plain = [prompt for prompt in prompts if not prompt.is_api_request]
    warn_of_unused_fields(plain, [*_ROW_OPTIONS, *_UNSUPPORTED])


def _typed(name: str, value: object) -> object:
    """What it cannot read is left for `SamplingParams` to refuse."""
    text = str(value).strip() if isinstance(value, str | float) else ""
    if name in ("speculate", "ignore_eos"):
        return _TRUTHS.get(text.lower(), value)
    if name in _WHOLE and _THOUSANDS.fullmatch(text):
        raise UsageError(f"{name} is {text}, which can be read in two ways; write digits alone")
    if name not in (*_WHOLE, *_FRACTIONAL) or not _NUMBER.fullmatch(text):
        return value
    number = Decimal(text.replace(",", "."))
    return int(number) if name in _WHOLE and number == int(number) else float(number)
