"""Reads rows of tensors from safetensors files.

The safetensors library checks each file. The rows are then read with `pread`, because mapped
pages would count towards the process's memory beside the packed copy.
"""

import json
import os
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from draftline.backends.native._kernels import Format
from draftline.checkpoint.files import USE_ORIGINAL, ModelFiles
from draftline.errors import ModelError, one_line

_FORMATS = {"F32": Format.f32, "F16": Format.f16, "BF16": Format.bf16}
_DTYPES = {"F32": "f4", "F16": "f2", "BF16": "u2", "I64": "i8", "I32": "i4"}


@dataclass(frozen=True)
class Tensor:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def format(self) -> Format:
        return _FORMATS[self.dtype]

    def read(self, first: int = 0, last: int | None = None) -> NDArray[np.generic]:
        """Rows [first, last) in the stored type. NumPy has no bf16, so that comes as its bits."""
        count = (self.shape[0] if last is None else last) - first
        rows = np.empty((count, *self.shape[1:]), _DTYPES[self.dtype])
        try:
            with open(self.path, "rb") as file:
                start = self.offset + first * rows.strides[0]
                if os.preadv(file.fileno(), [rows.view(np.uint8).data], start) < rows.nbytes:
                    raise OSError("it was cut short while being read")
        except OSError as error:
            raise ModelError(f"cannot read {self.path} ({one_line(error)}); try again") from error
        return rows

    def read_f32(self, first: int = 0, last: int | None = None) -> NDArray[np.float32]:
        rows = self.read(first, last)
        if self.format is Format.bf16:
            return (rows.astype(np.uint32) << 16).view(np.float32)
        return rows.astype(np.float32, copy=False)


class Tensors:
    """All of a model's tensors. Each is taken once, so that leftovers can be noticed."""

    def __init__(self, files: ModelFiles, paths: Sequence[Path] = ()) -> None:
        self._model = files.name
        self.left: dict[str, Tensor] = {}
        for path in paths or files.weights():
            try:
                self.left |= {_text_name(name): it for name, it in _read_header(path).items()}
            except (SafetensorError, OSError) as error:
                cause = f"it is truncated or not a safetensors file: {one_line(error)}"
                raise files.damaged(path.name, cause) from error

    def __contains__(self, name: str) -> bool:
        return name in self.left

    def rename(self, pattern: str, replacement: str) -> None:
        self.left = {re.sub(pattern, replacement, name): it for name, it in self.left.items()}

    def take(self, name: str, *shape: int) -> Tensor:
        return self._take(name, shape, _FORMATS)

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


def _text_name(name: str) -> str:
    """In a model that takes images too, the language model is one part among several."""
    name = re.sub(r"^model\.(?=vision_tower|multi_modal)|^language_model\.", "", name)
    return name.replace("model.language_model.", "model.")


def _read_header(path: Path) -> dict[str, Tensor]:
    with safe_open(path, "numpy") as checked, open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        entries = {name: header[name] for name in checked.keys()}  # noqa: SIM118
    return {
        name: Tensor(path, 8 + length + it["data_offsets"][0], it["dtype"], tuple(it["shape"]))
        for name, it in entries.items()
    }
