"""Reads rows of tensors from safetensors files.

The safetensors library checks each file. The rows are then read with `pread`, because mapped
pages would count towards the process's memory beside the packed copy.
"""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from draftline.checkpoint.files import ModelFiles
from draftline.checkpoint.tensors import Tensor, Tensors
from draftline.errors import ModelError, one_line

_NUMPY_TYPES = {"F32": "f4", "F16": "f2", "BF16": "u2", "I64": "i8", "I32": "i4"}
_MAX_READ = 1 << 30  # bytes; at 2 GiB Linux reads less than was asked for, and macOS refuses


@dataclass(frozen=True)
class _StoredTensor(Tensor):
    path: Path
    offset: int

    def read(self, first: int = 0, last: int | None = None) -> NDArray[np.generic]:
        count = (self.shape[0] if last is None else last) - first
        rows = np.empty((count, *self.shape[1:]), _NUMPY_TYPES[self.dtype])
        unread, start = rows.reshape(-1).view(np.uint8).data, self.offset + first * rows.strides[0]
        try:
            with open(self.path, "rb") as file:
                while unread:
                    if not (size := os.preadv(file.fileno(), [unread[:_MAX_READ]], start)):
                        raise OSError("it was cut short while being read")
                    unread, start = unread[size:], start + size
        except OSError as error:
            raise ModelError(f"cannot read {self.path} ({one_line(error)}); try again") from error
        return rows


def read_tensors(files: ModelFiles, paths: Sequence[Path]) -> Tensors:
    """Only the headers are read."""
    tensors: dict[str, Tensor] = {}
    for path in paths:
        try:
            tensors |= _read_header(path)
        except (SafetensorError, OSError) as error:
            cause = f"it is truncated or not a safetensors file: {one_line(error)}"
            raise files.damaged(path.name, cause) from error
    return Tensors(files.name, tensors)


def _read_header(path: Path) -> dict[str, Tensor]:
    with safe_open(path, "numpy") as checked, open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        entries = {name: header[name] for name in checked.keys()}  # noqa: SIM118
    return {
        _text_model_name(name): _StoredTensor(
            entry["dtype"], tuple(entry["shape"]), path, 8 + length + entry["data_offsets"][0]
        )
        for name, entry in entries.items()
    }


def _text_model_name(name: str) -> str:
    """In a model that takes images too, the language model is one part among several."""
    name = re.sub(r"^model\.(?=vision_tower|multi_modal)|^language_model\.", "", name)
    return name.replace("model.language_model.", "model.")
