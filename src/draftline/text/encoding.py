"""Decodes the text files that users hand us, as editors on any system save them."""

import codecs
from pathlib import Path

from draftline.errors import UsageError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path, errors: str = "strict") -> str:
    try:
        return decode_text(path.read_bytes(), str(path), errors)
    except OSError as error:
        raise UsageError(f"cannot read {path} ({error.strerror}); check the path") from error


def decode_text(data: bytes, source: str, errors: str = "strict") -> str:
    """UTF-8, or whatever a byte-order mark names. Every line ends with a plain newline."""
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding, errors)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{source}, line {line}: this is not UTF-8; save it as UTF-8") from None
    if "\0" in text:
        raise UsageError(f"{source} is not UTF-8 text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
