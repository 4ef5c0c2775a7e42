"""Finds a model's chat format, from its template and its added tokens."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from draftline.text.formats.deepseek import DeepSeek
from draftline.text.formats.gemma import Gemma
from draftline.text.formats.glm import Glm
from draftline.text.formats.harmony import FINAL, Harmony
from draftline.text.formats.hermes import Hermes
from draftline.text.formats.json_list import JsonList
from draftline.text.formats.llama import Llama
from draftline.text.formats.mistral import Mistral
from draftline.text.formats.pythonic import Pythonic
from draftline.text.formats.qwen_xml import QwenXml
from draftline.text.formats.syntax import CallSyntax


@dataclass(frozen=True)
class Reasoning:
    opener: str = "<think>"
    closer: str = "</think>"
    markers: tuple[str, ...] = ()
    """Special tokens that are part of those two."""
    before_content: str = ""
    wrapper: tuple[str, ...] = ()
    """An opener and a closer that the model may put around the whole of its content."""


@dataclass(frozen=True)
class ChatFormat:
    calls: CallSyntax
    reasoning: Reasoning
    has_own_calls: bool = True
    """If not, the model is asked for a generic syntax, and a grammar holds it to that."""
    has_own_reasoning: bool = True

    @property
    def markers(self) -> set[str]:
        """The special tokens that the parser has to see are among these."""
        calls, reasoning = self.calls, self.reasoning
        own = calls.closer, reasoning.opener, reasoning.closer
        return {
            *own,
            *calls.openers,
            *calls.markers,
            *calls.ignored,
            *reasoning.markers,
            *reasoning.wrapper,
        }


# The first wins whose words are all in the template.
_CALLS: dict[tuple[str, ...], CallSyntax] = {
    ("<|channel|>",): Harmony(),
    ("<|tool_call>",): Gemma(),
    ("<function=", "<parameter="): QwenXml(),
    ("<arg_key>",): Glm(),
    ("<tool_call>", "tools"): Hermes(),
    ("[TOOL_CALLS]", "[ARGS]"): Mistral(),
    ("[TOOL_CALLS]",): JsonList(("[TOOL_CALLS]",)),
    ("<|tool_call_start|>",): Pythonic(),
    ("List of tools: ",): Pythonic(),
    ("<|start_header_id|>", "ipython"): Llama(),
    ("<|start_of_role|>", "tools"): JsonList(("<|tool_call|>", "<tool_call>")),
    ("<|/tool|>",): JsonList(("<|tool_call|>",), "<|/tool_call|>"),
    (DeepSeek.openers[0], "```json"): DeepSeek(),
}
_REASONING = {
    "<|channel|>": Reasoning(
        "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", before_content=FINAL
    ),
    "<|channel>": Reasoning("<|channel>thought", "<channel|>", markers=("<|channel>",)),
    "[THINK]": Reasoning("[THINK]", "[/THINK]"),
    "<response>": Reasoning(wrapper=("<response>", "</response>")),  # Granite 3.3
    "think>": Reasoning(),
}


def format_of(mentions: Callable[[str], bool], added_tokens: Collection[str]) -> ChatFormat:
    """`mentions` says whether a word is in the template."""
    calls = next((syntax for words, syntax in _CALLS.items() if all(map(mentions, words))), None)
    reasoning = next((markers for word, markers in _REASONING.items() if mentions(word)), None)
    if not reasoning and "[THINK]" in added_tokens:
        reasoning = _REASONING["[THINK]"]
    return ChatFormat(calls or Hermes(), reasoning or Reasoning(), bool(calls), bool(reasoning))
