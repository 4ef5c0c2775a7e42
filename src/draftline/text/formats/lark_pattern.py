"""Turns a Lark grammar that is not recursive into one pattern, which a JSON schema can hold.

That is how the grammar of a custom tool, such as Codex's apply_patch, is enforced inside a string.
"""

import json
import re

from draftline.errors import UsageError

_MAX_LENGTH = 100_000  # of the pattern; rules that use each other twice double it each time
_COMMON = {
    "LF": r"\n",
    "CR": r"\r",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "DIGIT": "[0-9]",
    "INT": "[0-9]+",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[_a-zA-Z][_a-zA-Z0-9]*",
}
_RULE = re.compile(r"^[?!]?(\w+)(?:\.\d+)?\s*:(.*(?:\n\s*\|.*)*)", re.MULTILINE)
_TOKEN = re.compile(r"""//.*|->\s*\w+|"(?:[^"\\]|\\.)*"|/(?:[^/\\]|\\.)+/[a-z]*|\w+|\S""")
_OPERATORS = {"[": "(", "]": ")?", **{operator: operator for operator in "()|?*+"}}


def pattern_of(grammar: str) -> str:
    """Raises UsageError with the part that a pattern cannot express."""
    if found := re.search(r"^\s*%(?!import common\.)\w+", grammar, re.MULTILINE):
        raise UsageError(found[0].strip())
    rules = dict(_RULE.findall(re.sub(r"(?m)^[ \t]*//.*\n", "", grammar)))
    done = {name: pattern for name, pattern in _COMMON.items() if name not in rules}

    def expanded(name: str) -> str:
        if name not in done:
            if name not in rules:
                raise UsageError(f"the rule {name:.60}, which is recursive or missing")
            pattern = ""
            for token in _TOKEN.findall(rules.pop(name)):
                if len(pattern := pattern + piece(token)) > _MAX_LENGTH:
                    raise UsageError("its size")
            done[name] = pattern
        return done[name]

    def piece(token: str) -> str:
        if token.startswith(("//", "->")) or token in _OPERATORS:
            return _OPERATORS.get(token, "")
        if token[0] == '"':
            return f"({_escaped(json.loads(token))})"
        if token[0] == "/" and len(token) > 1:
            body, _, flags = token[1:].rpartition("/")
            return f"(?{flags}:{body})"
        if not re.fullmatch(r"\w+", token):
            raise UsageError(f"the operator {token}")
        return f"({expanded(token)})"

    try:
        return f"^({expanded('start')})$"
    except (ValueError, RecursionError) as error:
        raise error if isinstance(error, UsageError) else UsageError("its text") from None


def _escaped(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text).replace("\n", r"\n")
