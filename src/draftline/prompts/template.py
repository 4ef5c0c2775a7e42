"""Makes a row's prompt from its columns, as in "Is this kind? {Review}"."""

import re
from collections.abc import Collection, Mapping

from draftline.errors import UsageError
from draftline.prompts.fields import field_name
from draftline.text.formats.values import as_text

# A brace before a quote opens JSON, which stays as it is.
_PLACEHOLDER = re.compile(r'\{(\{[^{}]*\})\}|\{(?!\s*["\'])([^{}\n]+)\}')


def cell_text(value: object) -> str:
    return "" if value is None else as_text(value)


class Template:
    def __init__(self, text: str) -> None:
        self._text = text
        self._names = [name for _, name in _PLACEHOLDER.findall(text) if name.strip()]
        self.columns = {*map(field_name, self._names)}
        if not self.columns:
            raise UsageError("--template names no column; write one in single braces, as {Review}")

    def check(self, columns: Collection[str]) -> None:
        known = {*map(field_name, columns)}
        for name in (name for name in self._names if field_name(name) not in known):
            raise UsageError(
                f"--template has {{{name:.60}}}, and the columns are {', '.join(columns):.300}; "
                "name one of them, or double the braces to keep them"
            )

    def fill(self, row: Mapping[str, object]) -> str:
        """A cell's own braces are only text."""
        loosely = {field_name(name): value for name, value in row.items()}

        def cell(name: str) -> str:
            return cell_text(row.get(name, loosely.get(field_name(name))))

        if not any(cell(name).strip() for name in self._names):
            raise UsageError(f"{self._names[0]:.60} is empty; fill it in, or remove the row")
        return _PLACEHOLDER.sub(
            lambda found: found[1] or (cell(found[2]) if found[2].strip() else found[0]), self._text
        )
