"""A checkpoint's tensors by name, whichever file format holds them."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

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
    "NVFP4": Block(64, 36),
    "IQ3_S": Block(256, 110),
    "IQ3_XXS": Block(256, 98),
    "IQ2_S": Block(256, 82),
    "IQ2_XS": Block(256, 74),
    "IQ2_XXS": Block(256, 66),
    "IQ1_M": Block(256, 56),
    "IQ1_S": Block(256, 50),
    "TQ2_0": Block(256, 66),
    "TQ1_0": Block(256, 54),
    "Q1_0": Block(128, 18),
}
"""GGUF's quantised types. A row is whole blocks."""

_NUMPY_TYPES = {"F64": "f8", "F32": "f4", "F16": "f2", "BF16": "u2", "U8": "u1"}
_NUMPY_TYPES |= {"I64": "i8", "I32": "i4", "I16": "i2", "I8": "i1"}


class File(Protocol):
    """What tensors are stored in, here or on the Hub."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    @property
    def identity(self) -> tuple[object, ...]:
        """It changes when the contents may have."""

    def read_into(self, values: NDArray[np.uint8], start: int) -> None: ...


def as_f32(values: NDArray[np.generic], dtype: str) -> NDArray[np.float32]:
    """Converts rows as `Tensor.read` gives them."""
    if dtype == "BF16":
        return (values.astype(np.uint32) << 16).view(np.float32)
    if dtype == "Q1_0":  # which the gguf package names, and cannot read
        blocks = values.reshape(-1, BLOCK_TYPES[dtype].nbytes).view(np.uint8)
        signs = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32) * 2 - 1
        values = (blocks[:, :2].view(np.float16) * signs).reshape(*values.shape[:-1], -1)
    elif dtype in BLOCK_TYPES:
        import gguf

        values = gguf.dequantize(values, gguf.GGMLQuantizationType[dtype])
    return values.astype(np.float32, copy=False)


@dataclass(frozen=True)
class Tensor(ABC):
    """It holds no values, and reads rows when asked."""

    dtype: str  # such as F32, BF16 or Q4_K
    shape: tuple[int, ...]

    @abstractmethod
    def read(self, first: int = 0, last: int | None = None) -> NDArray[np.generic]:
        """Rows [first, last) in `dtype`. bf16 comes as its bits, and blocks as their bytes."""

    def read_f32(self, first: int = 0, last: int | None = None) -> NDArray[np.float32]:
        values = as_f32(self.read(first, last), self.dtype)
        return values * self.factor.read_f32() if self.factor else values

    @property
    def factor(self) -> "Tensor | None":
        """One number that multiplies all that `read` gives, as NVFP4's matrices have."""
        return None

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
class View(Tensor):
    """Some or all of another tensor's values, in the same type."""

    stored: Tensor

    @property
    def factor(self) -> Tensor | None:
        return self.stored.factor

    @property
    def is_read_whole(self) -> bool:
        return self.stored.is_read_whole


@dataclass(frozen=True)
class Rows(View):
    start: int
    step: int = 1

    @classmethod
    def of(cls, stored: Tensor, start: int, count: int, step: int = 1) -> "Rows":
        return cls(stored.dtype, (count, *stored.shape[1:]), stored, start, step)

    def read(self, first: int = 0, last: int | None = None) -> NDArray[np.generic]:
        final = (self.shape[0] if last is None else last) - 1
        rows = self.stored.read(self.start + first * self.step, self.start + final * self.step + 1)
        return np.ascontiguousarray(rows[:: self.step])


@dataclass(frozen=True)
class Deinterleaved(View):
    """Queries or keys of a model that rotates neighbours in a head, where we rotate its halves."""

    head_dim: int

    def read(self, first: int = 0, last: int | None = None) -> NDArray[np.generic]:
        last, size = self.shape[0] if last is None else last, self.head_dim
        start = first - first % size
        heads = self.stored.read(start, last + -last % size)
        halves = heads.reshape(-1, size // 2, 2, *heads.shape[1:]).swapaxes(1, 2)
        return halves.reshape(heads.shape)[first - start : last - start]


@dataclass(frozen=True)
class Widened(Tensor):
    stored: Tensor

    @classmethod
    def of(cls, stored: Tensor) -> "Widened":
        return cls("F32", stored.shape, stored)

    @property
    def precision(self) -> str:
        return self.stored.precision if self.stored.precision in ("F16", "BF16") else "F32"

    def read(self, first: int = 0, last: int | None = None) -> NDArray[np.generic]:
        return self.stored.read_f32(first, last)


@dataclass(frozen=True)
class Transposed(View):
    @classmethod
    def of(cls, stored: Tensor) -> "Transposed":
        return cls(stored.dtype, stored.shape[::-1], stored)

    @property
    def is_read_whole(self) -> bool:
        return True

    def read(self, first: int = 0, last: int | None = None) -> NDArray[np.generic]:
        return np.ascontiguousarray(self.stored.read().T[first:last])


@dataclass(frozen=True)
class Reordered(View):
    order: NDArray[np.int64] = field(compare=False)
    """The stored row for each of its own. It comes from the same file."""

    @property
    def is_read_whole(self) -> bool:
        return True

    def read(self, first: int = 0, last: int | None = None) -> NDArray[np.generic]:
        return self.stored.read()[self.order[first:last]]


@dataclass(frozen=True)
class StoredTensor(Tensor):
    file: File
    offset: int
    factor: "StoredTensor | None" = None
    """For a stack, it has one number for each expert."""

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
        start = self.offset + first * math.prod(row) * rows.itemsize
        self.file.read_into(rows.reshape(-1).view(np.uint8), start)
        return rows

    def unstacked(self) -> list["StoredTensor"]:
        size = self.nbytes // self.shape[0]
        factors = self.factor.unstacked() if self.factor else [None] * self.shape[0]
        return [
            replace(
                self, shape=self.shape[1:] or (1,), offset=self.offset + index * size, factor=factor
            )
            for index, factor in enumerate(factors)
        ]

    def identity(self) -> list[object]:
        return [self.dtype, self.shape, self.offset, self.file.identity]

    @property
    def _as_array(self) -> tuple[tuple[int, ...], str]:
        if block := BLOCK_TYPES.get(self.dtype):
            return (*self.shape[:-1], self.shape[-1] // block.weights * block.nbytes), "u1"
        return self.shape, _NUMPY_TYPES[self.dtype]


class HeldTable:
    """A matrix in memory as it is stored, of which a few rows are wanted at a time."""

    def __init__(self, tensor: Tensor) -> None:
        tensor = Widened.of(tensor) if tensor.factor else tensor
        self._values, self._dtype = tensor.read(), tensor.dtype

    def rows(self, ids: Sequence[int] | NDArray[np.intp]) -> NDArray[np.float32]:
        return as_f32(self._values.take(ids, axis=0), self._dtype)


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
