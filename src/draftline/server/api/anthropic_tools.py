"""The tools that Anthropic defines and a client runs. A request names them and gives no schema."""

from collections.abc import Mapping

from draftline.server.errors import unsupported
from draftline.text.conversation import Function

_STRING, _INTEGER = {"type": "string"}, {"type": "integer"}
_BASH = {
    "properties": {
        "command": _STRING | {"description": "The command to run."},
        "restart": {"type": "boolean", "description": "Start a new shell instead."},
    }
}
_EDITOR = {
    "properties": {
        "command": _STRING | {"enum": ["view", "create", "str_replace", "insert"]},
        "path": _STRING | {"description": "An absolute path."},
        "file_text": _STRING | {"description": "For create: all of the file."},
        "old_str": _STRING | {"description": "For str_replace: text that occurs exactly once."},
        "new_str": _STRING | {"description": "For str_replace: what takes its place."},
        "insert_line": _INTEGER | {"description": "For insert: the line to follow, or 0."},
        "insert_text": _STRING | {"description": "For insert: the new lines."},
        "view_range": {
            "type": "array",
            "items": _INTEGER,
            "description": "For view: the first line and the last.",
        },
    },
    "required": ["command", "path"],
}
_OFFERED: dict[str, tuple[str, Mapping[str, object]]] = {
    "bash": ("Runs a command in a bash shell that keeps its state between calls.", _BASH),
    "text_editor": ("Views a file or a folder, or creates or edits a file.", _EDITOR),
}
_REFUSED = ("computer", "memory")


def function_for(versioned_type: str, name: str | None) -> Function | None:
    """Returns None for a tool that Anthropic's servers would run, such as web search."""
    kind = versioned_type.rpartition("_")[0]
    if kind in _REFUSED:
        raise unsupported(f"tools.{versioned_type:.100}", "define it with an input_schema instead")
    if kind not in _OFFERED:
        return None
    description, schema = _OFFERED[kind]
    return Function(name or kind, description, {"type": "object", **schema})
