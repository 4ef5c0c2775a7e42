"""A checkpoint's tensors by name, whichever file format holds them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Container
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from draftline.errors import USE_ORIGINAL, ModelError


@dataclass(frozen=True)
class Tensor(ABC):
    """It holds no values, and reads rows when asked."""

    dtype: str  # such as F32, F16 or BF16
    shape: tuple[int, ...]

    @abstractmethod
    def read(self, first: int = 0, last: int | None = None) -> NDArray[np.generic]:
        """Rows [first, last) in the stored type. NumPy has no bf16, so that comes as its bits."""

    def read_f32(self) -> NDArray[np.float32]:
        values = self.read()
        if self.dtype == "BF16":
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32, copy=False)


class Tensors:
    """All of a model's tensors. Each is taken once, so that leftovers can be noticed."""

    def __init__(self, model: str, tensors: dict[str, Tensor]) -> None:
        self._model, self.left = model, tensors

    def __contains__(self, name: str) -> bool:
        return name in self.left

    def rename(self, pattern: str, replacement: str) -> None:
        self.left = {
            re.sub(pattern, replacement, name): tensor for name, tensor in self.left.items()
        }

    def take(self, name: str, *shape: int) -> Tensor:
        return self._take(name, shape, ("F32", "F16", "BF16"))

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
                raise self._mismatch(f"{name} has no place in the model")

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
            f"the weights of {self._model} do not fit its config.json ({cause}); "
            "take both from the same checkpoint"
        )
