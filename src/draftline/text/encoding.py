"""Decodes the text files that users hand us."""

import io
import json
from pathlib import Path

from draftline.errors import UsageError


def read_text(path: Path, errors: str = "strict") -> str:
    try:
        return decode_text(path.read_bytes(), str(path), errors)
    except OSError as error:
        raise UsageError(f"cannot read {path} ({error.strerror}); check the path") from error


def decode_text(data: bytes, source: str, errors: str = "strict") -> str:
    """Takes the encodings that `json` does, and ends every line with a plain newline."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{source}, line {line}: this is not UTF-8; save it as UTF-8") from None
