"""A checkpoint's tensors by name, whichever file format holds them."""

import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Container
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftline.checkpoint.identity import WeightFile
from draftline.errors import USE_ORIGINAL, ModelError


class Block(NamedTuple):
    weights: int
    nbytes: int


BLOCK_TYPES = {
    "Q4_0": Block(32, 18),
    "Q4_1": Block(32, 20),
    "Q5_0": Block(32, 22),
    "Q5_1": Block(32, 24),
    "Q8_0": Block(32, 34),
    "Q2_K": Block(256, 84),
    "Q3_K": Block(256, 110),
    "Q4_K": Block(256, 144),
    "Q5_K": Block(256, 176),
    "Q6_K": Block(256, 210),
    "IQ4_NL": Block(32, 18),
    "IQ4_XS": Block(256, 136),
    "MXFP4": Block(32, 17),
}
"""GGUF's quantised types. A row is whole blocks."""

_NUMPY_TYPES = {"F32": "f4", "F16": "f2", "BF16": "u2", "I64": "i8", "I32": "i4", "U8": "u1"}
_MAX_READ = 1 << 30  # bytes; at 2 GiB Linux reads less than was asked for, and macOS refuses


@dataclass(frozen=True)
class Tensor(ABC):
    """It holds no values, and reads rows when asked."""

    dtype: str  # such as F32, BF16 or Q4_K
    shape: tuple[int, ...]

    @abstractmethod
    def read(self, first: int = 0, last: int | None = None) -> NDArray[np.generic]:
        """Rows [first, last) in `dtype`. bf16 comes as its bits, and blocks as their bytes."""

    def read_f32(self, first: int = 0, last: int | None = None) -> NDArray[np.float32]:
        values = self.read(first, last)
        if self.dtype == "BF16":
            return (values.astype(np.uint32) << 16).view(np.float32)
        if self.dtype in BLOCK_TYPES:
            import gguf

            values = gguf.dequantize(values, gguf.GGMLQuantizationType[self.dtype])
        return values.astype(np.float32, copy=False)

    @property
    def precision(self) -> str:
        """The type that it is held in, unless another is asked for."""
        return self.dtype

    @property
    def is_read_whole(self) -> bool:
        """Whether a few rows take as long to read as all of them."""
        return False

    def expert(self, index: int) -> "Tensor":
        """Its matrix for one expert, if it is a stack of them."""
        return self

    def identity(self) -> list[object]:
        """It changes when the values may have, and takes no reading of them."""
        parts = [type(self).__name__, *(getattr(self, entry.name) for entry in fields(self))]
        return [part.identity() if isinstance(part, Tensor) else part for part in parts]


@dataclass(frozen=True)
class Transposed(Tensor):
    stored: Tensor

    @classmethod
    def of(cls, stored: Tensor) -> "Transposed":
        return cls(stored.dtype, stored.shape[::-1], stored)

    @property
    def is_read_whole(self) -> bool:
        return True

    def read(self, first: int = 0, last: int | None = None) -> NDArray[np.generic]:
        return np.ascontiguousarray(self.stored.read().T[first:last])


@dataclass(frozen=True)
class Reordered(Tensor):
    stored: Tensor
    order: NDArray[np.int64] = field(compare=False)
    """The stored row for each of its own. It comes from the same file."""

    @property
    def is_read_whole(self) -> bool:
        return True

    def read(self, first: int = 0, last: int | None = None) -> NDArray[np.generic]:
        return self.stored.read()[self.order[first:last]]


@dataclass(frozen=True)
class StoredTensor(Tensor):
    """It is read with `pread`, because mapped pages would count towards the process's memory beside
    the packed copy."""

    file: WeightFile
    offset: int

    @property
    def is_readable(self) -> bool:
        return self.dtype in BLOCK_TYPES or self.dtype in _NUMPY_TYPES

    @property
    def nbytes(self) -> int:
        shape, numpy_type = self._as_array
        return math.prod(shape) * np.dtype(numpy_type).itemsize

    def read(self, first: int = 0, last: int | None = None) -> NDArray[np.generic]:
        (count, *row), numpy_type = self._as_array
        rows = np.empty(((count if last is None else last) - first, *row), numpy_type)
        with self.file.reading() as path:
            read_into(rows.reshape(-1).view(np.uint8), path, self.offset + first * rows.strides[0])
        return rows

    def unstacked(self) -> list["StoredTensor"]:
        size = self.nbytes // self.shape[0]
        return [
            StoredTensor(self.dtype, self.shape[1:], self.file, self.offset + index * size)
            for index in range(self.shape[0])
        ]

    def identity(self) -> list[object]:
        return [self.dtype, self.shape, self.offset, self.file.identity]

    @property
    def _as_array(self) -> tuple[tuple[int, ...], str]:
        if block := BLOCK_TYPES.get(self.dtype):
            return (*self.shape[:-1], self.shape[-1] // block.weights * block.nbytes), "u1"
        return self.shape, _NUMPY_TYPES[self.dtype]


def read_into(values: NDArray[np.uint8], path: Path, start: int) -> None:
    unread = values.data
    with open(path, "rb") as file:
        while unread:
            if not (size := os.preadv(file.fileno(), [unread[:_MAX_READ]], start)):
                raise OSError("it was cut short while being read")
            unread, start = unread[size:], start + size


class Tensors:
    """All of a model's tensors. Each is taken once, so that leftovers can be noticed."""

    def __init__(
        self,
        model: str,
        tensors: dict[str, Tensor],
        config_name: str = "config.json",
        remedy: str = "take both from the same checkpoint",
    ) -> None:
        """The last two are for the message when the tensors do not fit the config."""
        self._model, self.left, self._config_name, self._remedy = (
            model,
            tensors,
            config_name,
            remedy,
        )

    def __contains__(self, name: str) -> bool:
        return name in self.left

    def rename(self, pattern: str, replacement: str) -> None:
        self.left = {
            re.sub(pattern, replacement, name): tensor for name, tensor in self.left.items()
        }

    def take(self, name: str, *shape: int) -> Tensor:
        return self._take(name, shape, ("F32", "F16", "BF16", *BLOCK_TYPES))

    def take_integers(self, name: str, count: int) -> NDArray[np.int64]:
        return self._take(name, (count,), ("I64", "I32")).read().astype(np.int64)

    def checked_ids(self, name: str, ids: NDArray[np.int64], size: int) -> NDArray[np.int64]:
        if ids.min() < 0 or ids.max() >= size:
            raise self._mismatch(f"{name} names tokens outside the vocabulary")
        return ids

    def check_all_taken(self, harmless: str) -> None:
        """A leftover would be arithmetic that we skip, unless its name starts as `harmless`."""
        for name in self.left:
            if not re.match(harmless, name):
                raise self._mismatch(f"{name!r:.100} has no place in the model")

    def _take(self, name: str, shape: tuple[int, ...], dtypes: Container[str]) -> Tensor:
        tensor = self.left.pop(name, None)
        if tensor is None:
            raise self._mismatch(f"{name} is missing")
        if tensor.dtype not in dtypes:
            raise ModelError(
                f"{name} of {self._model} is stored as {tensor.dtype}, which is not read; "
                + USE_ORIGINAL
            )
        if tensor.shape != shape:
            raise self._mismatch(f"{name} has shape {list(tensor.shape)}, not {list(shape)}")
        return tensor

    def _mismatch(self, cause: str) -> ModelError:
        return ModelError(
            f"the weights of {self._model} do not fit its {self._config_name} ({cause}); "
            + self._remedy
        )
