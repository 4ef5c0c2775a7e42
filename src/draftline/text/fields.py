"""The names that datasets give to the fields of a prompt row."""

import re

CHAT_FIELDS = ("messages", "turns", "conversations", "conversation")
TASK_FIELDS = ("instruction", "question", "problem", "query", "input")
"""Each holds the prompt of a row that has no `prompt`, and none of the fields before it."""
PROMPT_FIELDS = ("prompt", *CHAT_FIELDS, *TASK_FIELDS)

_ALIASES = {
    **dict.fromkeys(("system_prompt", "system_message"), "system"),
    **dict.fromkeys(("max_completion_tokens", "max_new_tokens", "max_output_tokens"), "max_tokens"),
    "stop_sequences": "stop",
    "repeat_penalty": "repetition_penalty",
    "temp": "temperature",
}
_WORD_BREAK = re.compile(r"[\s-]+|(?<=[a-z])(?=[A-Z])")


def field_name(heading: str) -> str:
    """`Max Tokens`, `maxTokens` and `max_completion_tokens` are all `max_tokens`."""
    name = _WORD_BREAK.sub("_", heading.strip().strip('"')).lower()
    return _ALIASES.get(name, name)
