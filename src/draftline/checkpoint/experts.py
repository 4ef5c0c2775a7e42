"""Gives every checkpoint's experts one layout. In each layer `mlp.gate` is the router, and
`mlp.experts.gate_proj`, `up_proj` and `down_proj` are stacks of [experts, outputs, inputs]."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from draftline.checkpoint.tensors import Rows, StoredTensor, Tensor, Transposed, Widened

_MODULE = r"(?:block_sparse_moe|feed_forward|mlp)"
_RENAMES = {
    rf"\.({_MODULE}\.(gate|router(\.layer)?)|router\.proj)\.": ".mlp.gate.",
    rf"\.{_MODULE}\.input_linear\.weight": ".experts.gate_up_proj",
    rf"\.{_MODULE}\.output_linear\.weight": ".experts.down_proj",
}
_EXPERTS = re.compile(rf"(.*layers\.\d+\.)(?:{_MODULE}\.)?experts\.(.+)")
_ONE_EXPERT = re.compile(r"(\d{1,4})\.(\w+)\.weight")
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}

MAX_EXPERTS = 4096  # as in the extension


@dataclass(frozen=True)
class _Stack(Tensor):
    parts: tuple[Tensor, ...] = field(hash=False)

    @classmethod
    def of(cls, parts: Iterable[Tensor]) -> "_Stack":
        parts = tuple(parts)
        if len({part.dtype for part in parts}) > 1:  # as when an adapter changes only some
            parts = tuple(map(Widened.of, parts))
        return cls(parts[0].dtype, (len(parts), *parts[0].shape), parts)

    @property
    def precision(self) -> str:
        return self.parts[0].precision

    def read(self, first: int = 0, last: int | None = None) -> NDArray[np.generic]:
        return np.stack([part.read() for part in self.parts[first:last]])

    def expert(self, index: int) -> Tensor:
        return self.parts[index]

    def identity(self) -> list[object]:
        return [part.identity() for part in self.parts]


@dataclass(frozen=True)
class _Mxfp4(Tensor):
    """gpt-oss's, as GGUF's blocks. It stores neighbours in one byte, and the scales apart."""

    nibbles: Tensor  # [rows, blocks, 16]
    scales: Tensor  # [rows, blocks]

    def read(self, first: int = 0, last: int | None = None) -> NDArray[np.generic]:
        nibbles = self.nibbles.read(first, last).view(np.uint8)
        low, high = nibbles[..., :8], nibbles[..., 8:]
        blocks = np.empty((*nibbles.shape[:2], 17), np.uint8)
        blocks[..., 0] = self.scales.read(first, last)
        blocks[..., 1::2] = low & 0x0F | high << 4
        blocks[..., 2::2] = low >> 4 | high & 0xF0
        return blocks.reshape(len(blocks), -1)


def stack_experts(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What fits no known layout is left, to be refused with the other tensors' faults."""
    result, layers = {}, defaultdict[str, dict[str, Tensor]](dict)
    for name, tensor in tensors.items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if found := _EXPERTS.fullmatch(name):
            layers[found[1]][found[2]] = tensor
        else:
            result[name] = tensor
    for layer, stored in layers.items():
        for name, tensor in _split_gate_up(_stacks(stored)).items():
            result[f"{layer}mlp.experts.{name}"] = tensor
    return result


def _stacks(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    stacks, singles = dict[str, Tensor](), defaultdict[str, dict[int, Tensor]](dict)
    for name, tensor in stored.items():
        if found := _ONE_EXPERT.fullmatch(name):
            singles[_PROJECTIONS.get(found[2], found[2])][int(found[1])] = tensor
        elif parts := _unstacked(tensor):
            name = re.sub("_proj$", "_proj.weight", name.replace("_bias", ".bias"))
            stacks[name] = _Stack.of(parts)
        else:
            stacks[name] = tensor
    for name, by_index in singles.items():
        is_whole = by_index.keys() == set(range(len(by_index)))
        if is_whole and len({tensor.shape for tensor in by_index.values()}) == 1:
            stacks[f"{name}.weight"] = _Stack.of(by_index[index] for index in sorted(by_index))
    for name in ("gate_up_proj", "down_proj"):
        nibbles, scales = stacks.get(f"{name}_blocks"), stacks.get(f"{name}_scales")
        if nibbles and scales and _is_mxfp4(nibbles, scales):
            del stacks[f"{name}_blocks"], stacks[f"{name}_scales"]
            count, rows, blocks = scales.shape
            stacks[f"{name}.weight"] = _Stack.of(
                _Mxfp4("MXFP4", (rows, 32 * blocks), nibbles.expert(index), scales.expert(index))
                for index in range(count)
            )
    return stacks


def _unstacked(tensor: Tensor) -> list[StoredTensor]:
    is_stack = len(tensor.shape) > 1 and 0 < tensor.shape[0] <= MAX_EXPERTS
    if isinstance(tensor, StoredTensor) and is_stack and tensor.is_readable:
        return tensor.unstacked()
    return []


def _is_mxfp4(nibbles: Tensor, scales: Tensor) -> bool:
    fits = len(scales.shape) == 3 and nibbles.shape == (*scales.shape, 16)
    return fits and isinstance(scales, _Stack) and nibbles.dtype == scales.dtype == "U8"


def _split_gate_up(stacks: dict[str, Tensor]) -> dict[str, Tensor]:
    """The shapes show whether the matrices are stored transposed. Only gpt-oss has a fused bias,
    and only there do the gate's rows alternate with the others."""
    fused, down = stacks.get("gate_up_proj.weight"), stacks.get("down_proj.weight")
    if not (isinstance(fused, _Stack) and isinstance(down, _Stack) and len(down.shape) == 3):
        return stacks
    if fused.shape[1:] == (down.shape[2], 2 * down.shape[1]) and fused.dtype in (
        "F32",
        "F16",
        "BF16",
    ):
        stacks["gate_up_proj.weight"] = _Stack.of(map(Transposed.of, fused.parts))
        stacks["down_proj.weight"] = _Stack.of(map(Transposed.of, down.parts))
    alternate = "gate_up_proj.bias" in stacks
    for kind in ("weight", "bias"):
        both = stacks.get(f"gate_up_proj.{kind}")
        if isinstance(both, _Stack) and both.shape[1] % 2 == 0:
            del stacks[f"gate_up_proj.{kind}"]
            half = both.shape[1] // 2
            for name, start in (("gate", 0), ("up", 1 if alternate else half)):
                stacks[f"{name}_proj.{kind}"] = _Stack.of(
                    Rows.of(part, start, half, 1 + alternate) for part in both.parts
                )
    return stacks
