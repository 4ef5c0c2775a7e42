"""Reads a GGUF file's metadata and its list of tensors.

The `gguf` package's reader takes seconds over a large vocabulary, and believes any size. Here every
count is held to a limit and to the file's length before anything is allocated for it.
"""

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from draftline.checkpoint.tensors import File

MAGIC = b"GGUF"

# The largest vocabularies have under a million tokens and merges together, in about 15 MB.
_MAX_BYTES, _MAX_ITEMS, _MAX_ENTRIES, _MAX_DIMENSIONS = 1 << 26, 1 << 22, 1 << 16, 8
_FIRST_READ = 1 << 18  # bytes
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


class HeaderError(Exception):
    """The file is damaged. Its message is the cause alone."""


class UnreadHeaderError(HeaderError):
    """The file may be sound."""


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]  # outermost first, which is the reverse of the file's order
    type_number: int
    offset: int  # from the start of the file


@dataclass(frozen=True)
class Header:
    file: File
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]
    nbytes: int


def read_header(file: File) -> Header:
    return _Parser(file).header()


def _check_start(start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise HeaderError("it is a Git LFS pointer, and not the file itself")
    if start.lstrip().startswith(b"<"):
        raise HeaderError("it is a web page, and not the file that the page offers")
    if not start.startswith(MAGIC):
        raise HeaderError("it does not start as a GGUF file does" if start else "it is empty")
    if len(start) < 24:
        raise HeaderError("it is cut short")
    if (version := int.from_bytes(start[4:8], "little")) not in (2, 3):
        is_swapped = version and not version & 0xFFFF
        raise UnreadHeaderError(
            "it is big-endian" if is_swapped else f"it is of GGUF version {version}, not 2 or 3"
        )


class _Parser:
    def __init__(self, file: File) -> None:
        self._file, self._data, self._at, self._items_left = file, bytearray(), 8, _MAX_ITEMS

    def header(self) -> Header:
        self._read_up_to(min(24, self._file.size))
        _check_start(bytes(self._data[:24]))
        tensor_count, key_count = self._numbers("Q", 2)
        if max(tensor_count, key_count) > _MAX_ENTRIES:
            raise HeaderError(f"its header claims {tensor_count} tensors and {key_count} keys")
        metadata = {self._string(): self._value() for _ in range(key_count)}
        entries = {self._string(): self._tensor() for _ in range(tensor_count)}
        if (len(entries), len(metadata)) != (tensor_count, key_count):
            raise HeaderError("its header has a key or a tensor twice")
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise HeaderError("its alignment is not a power of two")
        start = self._at + -self._at % alignment
        tensors = {
            name: TensorInfo(shape, type_number, start + offset)
            for name, (shape, type_number, offset) in entries.items()
        }
        return Header(self._file, metadata, tensors, self._at)

    def _tensor(self) -> tuple[tuple[int, ...], int, int]:
        if (dimensions := self._number("I")) > _MAX_DIMENSIONS:
            raise HeaderError(f"its header claims a tensor of {dimensions} dimensions")
        shape = tuple(self._numbers("Q", dimensions)[::-1]) or (1,)
        return shape, self._number("I"), self._number("Q")

    def _value(self) -> Any:
        if (type_number := self._number("I")) != _ARRAY:
            return self._values(type_number, 1)[0]
        return self._values(self._number("I"), self._number("Q"))

    def _values(self, type_number: int, count: int) -> list[Any]:
        self._items_left -= count
        if self._items_left < 0:
            raise HeaderError(f"its header claims more than {_MAX_ITEMS} values")
        if type_number == _STRING:
            return self._strings(count)
        if type_number not in _SCALARS:
            raise HeaderError(f"its header has a value of type {type_number}")
        return self._numbers(_SCALARS[type_number], count)

    def _number(self, code: str) -> int:
        number: int = self._numbers(code, 1)[0]
        return number

    def _numbers(self, code: str, count: int) -> list[Any]:
        layout = struct.Struct(f"<{count}{code}")
        self._read_up_to(self._at + layout.size)
        numbers = layout.unpack_from(self._data, self._at)
        self._at += layout.size
        return list(numbers)

    def _string(self) -> str:
        return self._strings(1)[0]

    def _strings(self, count: int) -> list[str]:
        data, end, strings = self._data, self._at, []
        for _ in range(count):
            if (start := end + _LENGTH.size) > len(data):
                self._read_up_to(start)
            if (end := start + _LENGTH.unpack_from(data, end)[0]) > len(data):
                self._read_up_to(end)
            strings.append(data[start:end].decode(errors="replace"))
        self._at = end
        return strings

    def _read_up_to(self, end: int) -> None:
        """Reads well ahead, since each read of a remote file is a request."""
        if end <= (held := len(self._data)):
            return
        if end > self._file.size:
            raise HeaderError("it is cut short, or its header claims false sizes")
        if end > _MAX_BYTES:
            raise HeaderError(f"its header claims over {_MAX_BYTES >> 20} MiB")
        end = min(max(end, 4 * held, _FIRST_READ), self._file.size, _MAX_BYTES)
        more = np.empty(end - held, np.uint8)
        self._file.read_into(more, held)
        self._data += more.data
