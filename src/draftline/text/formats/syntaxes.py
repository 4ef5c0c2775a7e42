"""Each family's syntax for tool calls."""

from dataclasses import replace

from draftline.text.formats.forms import (
    Header,
    JsonArguments,
    JsonCall,
    KeywordArguments,
    Name,
    QuotedArguments,
    Text,
)
from draftline.text.formats.syntax import CallSyntax
from draftline.text.formats.tagged import TaggedArguments

# Qwen2, Qwen3, SmolLM3 and Granite 4. A model with no syntax of its own is asked for it too.
HERMES = CallSyntax(
    name="Hermes",
    openers=("<tool_call>",),
    call=(Text("\n"), JsonCall(), Text("\n")),
    closer="</tool_call>",
    separator="\n",
)

# Qwen3.5 and Qwen3-Coder.
QWEN_XML = replace(
    HERMES,
    name="QwenXml",
    call=(
        Name("\n<function=", ">\n"),
        TaggedArguments(("<parameter=", ">"), ("\n", "\n</parameter>\n"), then="</function>"),
        Text("</function>\n"),
    ),
    lapses_into_json=True,
)

GLM = CallSyntax(
    name="Glm",
    openers=("<tool_call>",),
    call=(
        Name(),
        TaggedArguments(
            ("<arg_key>", "</arg_key>"),
            ("<arg_value>", "</arg_value>"),
            then="</tool_call>",
            gap=r'"\n"?',
        ),
    ),
    closer="</tool_call>",
    needs_closer=True,
    markers=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ends=("<|observation|>",),
)

GEMMA = CallSyntax(
    name="Gemma",
    openers=("<|tool_call>",),
    call=(Name("call:"), QuotedArguments('<|"|>')),
    closer="<tool_call|>",
    markers=('<|"|>',),
    ends=("<|tool_response>",),
)

# gpt-oss. A message to a function is a call, and its channel may come before or after the name.
HARMONY_FINAL = "<|channel|>final<|message|>"
HARMONY = CallSyntax(
    name="Harmony",
    openers=(
        "<|channel|>commentary to=functions.",
        "<|channel|>analysis to=functions.",
        "to=functions.",
    ),
    call=(
        Name(),
        Header(
            " <|constrain|>json",
            r"(<\|channel\|>(commentary|analysis))?( ?<\|constrain\|>json| json| code)?",
            "<|message|>",
        ),
        JsonArguments(),
    ),
    separator=None,
    markers=("<|channel|>", "<|message|>", "<|constrain|>", "<|start|>", "<|end|>"),
    ignored=(
        HARMONY_FINAL,
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>commentary<|message|>",
        "<|start|>assistant",
        "<|end|>",
    ),
    ends=("<|call|>",),
)

LLAMA = CallSyntax(
    name="Llama",
    openers=("<|python_tag|>",),
    call=(JsonCall("parameters", is_unmarked=True),),
    list_form=("", "; ", ""),
    separator=None,
    ends=("<|eom_id|>",),
    bare=True,
)

# Mistral's newer models. Some write an id before the arguments.
MISTRAL = CallSyntax(
    name="Mistral",
    openers=("[TOOL_CALLS]",),
    call=(Name(), Header("", r"(\[CALL_ID\][a-zA-Z0-9]{9})?", "[ARGS]"), JsonArguments()),
    markers=("[ARGS]", "[CALL_ID]"),
)

# LFM2.
PYTHONIC = CallSyntax(
    name="Pythonic",
    openers=("<|tool_call_start|>",),
    call=(Name(), KeywordArguments()),
    closer="<|tool_call_end|>",
    list_form=("[", ", ", "]"),
    separator=None,
)


def json_list(*openers: str, closer: str = "") -> CallSyntax:
    """Granite 3, Phi-4-mini, and the older Mistral models."""
    return CallSyntax(
        name="JsonList",
        openers=openers,
        call=(JsonCall(),),
        closer=closer,
        list_form=("[", ", ", "]"),
        separator=None,
    )


def _deepseek(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


# DeepSeek-R1 and its distils.
DEEPSEEK = CallSyntax(
    name="DeepSeek",
    openers=(_deepseek("tool call begin"),),
    call=(Name("function" + _deepseek("tool sep"), "\n```json\n"), JsonArguments(), Text("\n```")),
    closer=_deepseek("tool call end"),
    separator="\n",
    around=(_deepseek("tool calls begin"), _deepseek("tool calls end")),
    markers=(_deepseek("tool sep"),),
    ignored=(_deepseek("tool calls begin"), _deepseek("tool calls end")),
)
