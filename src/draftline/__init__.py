"""Exact speculative decoding: the same text, sooner. Start with `draftline.LLM`."""

from importlib import import_module
from typing import TYPE_CHECKING

from draftline.errors import DraftlineError, ModelError, UsageError

if TYPE_CHECKING:
    from draftline.engine.results import Chunk, Result, Stats, TokenLogprob, ToolCall
    from draftline.llm import LLM
    from draftline.spec_decode.protocol import DraftContext, Drafter, DraftSession, Pick

__all__ = [
    "LLM",
    "Chunk",
    "DraftContext",
    "DraftSession",
    "Drafter",
    "DraftlineError",
    "ModelError",
    "Pick",
    "Result",
    "Stats",
    "TokenLogprob",
    "ToolCall",
    "UsageError",
]

_HOMES = ("draftline.spec_decode.protocol", "draftline.engine.results", "draftline.llm")


def __getattr__(name: str) -> object:
    """Imports numpy and the rest on first use, so that the command line starts quickly."""
    if name in __all__:
        for home in map(import_module, _HOMES):
            if hasattr(home, name):
                return getattr(home, name)
    raise AttributeError(f"module 'draftline' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
