"""Finds a model's chat format, from its template and its added tokens."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from draftline.text.formats import syntaxes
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
    ("<|channel|>",): syntaxes.HARMONY,
    ("<|tool_call>",): syntaxes.GEMMA,
    ("<function=", "<parameter="): syntaxes.QWEN_XML,
    ("<arg_key>",): syntaxes.GLM,
    ("<tool_call>", "tools"): syntaxes.HERMES,
    ("[TOOL_CALLS]", "[ARGS]"): syntaxes.MISTRAL,
    ("[TOOL_CALLS]",): syntaxes.json_list("[TOOL_CALLS]"),
    ("<|tool_call_start|>",): syntaxes.PYTHONIC,
    ("List of tools: ",): syntaxes.PYTHONIC,
    ("<|start_header_id|>", "ipython"): syntaxes.LLAMA,
    ("<|start_of_role|>", "tools"): syntaxes.json_list("<|tool_call|>", "<tool_call>"),
    ("<|/tool|>",): syntaxes.json_list("<|tool_call|>", closer="<|/tool_call|>"),
    (syntaxes.DEEPSEEK.openers[0], "```json"): syntaxes.DEEPSEEK,
}
_REASONING = {
    "<|channel|>": Reasoning(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        before_content=syntaxes.HARMONY_FINAL,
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
    return ChatFormat(
        calls or syntaxes.HERMES, reasoning or Reasoning(), bool(calls), bool(reasoning)
    )
