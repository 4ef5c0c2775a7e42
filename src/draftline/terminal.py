"""Makes text safe to show, since a terminal obeys the control characters in what it is sent."""

_LINE = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if code != ord("\t")}
_LINES = _LINE | {ord("\n"): "\n"}


def printable(text: str) -> str:
    """Spells out every control character but tabs and line feeds."""
    return text.translate(_LINES)


def printable_line(text: str) -> str:
    """Spells out line feeds too."""
    return text.translate(_LINE)
