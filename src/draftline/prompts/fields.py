"""The names that datasets give to the fields of a prompt row."""

import re

CHAT_FIELDS = ("messages", "turns", "conversations", "conversation", "contents")
TASK_FIELDS = ("instruction", "question", "problem", "query", "input")
PROMPT_FIELDS = ("messages", "prompt", *CHAT_FIELDS[1:], *TASK_FIELDS)
"""The first of these that a row has holds its prompt."""

_ALIASES = {
    **dict.fromkeys(("system_prompt", "system_message", "system_instruction"), "system"),
    **dict.fromkeys(("max_completion_tokens", "max_new_tokens", "max_output_tokens"), "max_tokens"),
    "functions": "tools",
    "stop_sequences": "stop",
    "repeat_penalty": "repetition_penalty",
    "temp": "temperature",
}
_WORD_BREAK = re.compile(r"[\s-]+|(?<=[a-z])(?=[A-Z])")


def field_name(heading: str) -> str:
    """`Max Tokens`, `maxTokens` and `max_completion_tokens` are all `max_tokens`."""
    name = _WORD_BREAK.sub("_", heading.strip().strip('"')).lower()
    return _ALIASES.get(name, name)
