"""Says which packed matrices a spec becomes, and in which formats, before any weight is read."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from draftline.backends.native import _kernels
from draftline.checkpoint.tensors import BLOCK_TYPES, Tensor
from draftline.models.spec import Attention, Linear, Mlp, ModelSpec, Sublayer, Weight

WEIGHT_FORMATS = ("stored", *_kernels.weight_formats(), "int4")
_FLOAT_FORMATS = ("f32", "f16", "bf16")


class Role(Enum):
    """How much a matrix's rounding errors count, and so what `int4` makes of it: the first format
    if its rows are whole spans of 256, and else the second."""

    USUAL = "Q4_K", "Q5_0"
    SENSITIVE = "Q5_K", "Q5_1"
    """The values of attention, and the way down from an MLP."""
    OUTPUT = "Q6_K", "w8a8"


@dataclass(frozen=True)
class Segment:
    """Stored matrices of one dtype, packed as one. A fused matrix is one or more of these."""

    tensors: tuple[Tensor, ...]
    format: str

    @property
    def outputs(self) -> int:
        return sum(tensor.shape[0] for tensor in self.tensors)

    @property
    def inputs(self) -> int:
        return self.tensors[0].shape[1]

    @property
    def nbytes(self) -> int:
        return _kernels.Matrix.bytes_for(self.format, self.outputs, self.inputs)

    @property
    def is_quantised_here(self) -> bool:
        return self.format not in (*_FLOAT_FORMATS, self.tensors[0].dtype)

    def read(self, first: int, last: int) -> tuple[NDArray[np.uint8], _kernels.Dtype]:
        """The bytes of rows [first, last), and their type."""
        pieces = []
        for tensor in self.tensors:
            rows = tensor.shape[0]
            if first < rows and last > 0:
                pieces.append(tensor.read(max(first, 0), min(last, rows)).view(np.uint8))
            first, last = first - rows, last - rows
        joined = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        dtype = self.tensors[0].dtype
        return joined, _kernels.Dtype["BLOCKS" if dtype in BLOCK_TYPES else dtype]


def segment_of(tensor: Tensor, weights: str, role: Role = Role.USUAL) -> Segment:
    """Blocks stay as they are, whatever `weights` says."""
    if tensor.dtype in BLOCK_TYPES:
        return Segment((tensor,), tensor.dtype)
    if weights == "int4":
        return Segment((tensor,), role.value[tensor.shape[1] % BLOCK_TYPES["Q4_K"].weights > 0])
    return Segment((tensor,), tensor.precision.lower() if weights == "stored" else weights)


def _joined(segments: Iterable[Segment]) -> list[Segment]:
    """Neighbours of one dtype and format become one."""
    runs = groupby(segments, lambda segment: (segment.tensors[0].dtype, segment.format))
    return [
        Segment(tuple(tensor for segment in run for tensor in segment.tensors), format)
        for (_, format), run in runs
    ]


def _sensitive_weight(sublayer: Sublayer) -> Weight:
    match sublayer:
        case Attention():
            return sublayer.qkv.weights[-1]
        case Mlp():
            return sublayer.down.weights[0]


class Layout:
    def __init__(
        self,
        spec: ModelSpec,
        tensors: Mapping[str, Tensor],
        weights: str,
        target: "Layout | None" = None,
    ) -> None:
        """A head that has no embedding or output matrix among `tensors` uses its `target`'s."""
        self.spec, self.tensors = spec, tensors
        roles = {weight: Role.OUTPUT for part in spec.input.linears for weight in part.weights}
        roles |= {_sensitive_weight(block.sublayer): Role.SENSITIVE for block in spec.blocks}
        self.linears: dict[Linear, list[Segment]] = {
            linear: _joined(
                segment_of(tensors[weight.name], weights, roles.get(weight, Role.USUAL))
                for weight in linear.weights
            )
            for linear in self._linears()
        }

        def table(name: str, shared: Segment | None) -> Segment:
            if shared and name not in tensors:
                return shared
            is_output = tensors[name] == tensors.get(spec.output.name)
            return segment_of(tensors[name], weights, Role.OUTPUT if is_output else Role.USUAL)

        self.embedding: Segment = table(
            spec.input.embedding.name, target.embedding if target else None
        )
        self.output: Segment = table(spec.output.name, target.output if target else None)

    def segments(self) -> list[Segment]:
        """In the order that a pass reads them. Tied tables are the same segment twice."""
        return [*self._body(), self.output, self.embedding]

    def sizes(self, skipped_blocks: Container[int] = ()) -> tuple[int, int]:
        """`pass_bytes` and `parameters`, as in ModelInfo."""
        body = self._body(skipped_blocks)
        parameters = sum(segment.outputs * segment.inputs for segment in body)
        return sum(segment.nbytes for segment in (*body, self.output)), parameters

    def _body(self, skipped_blocks: Container[int] = ()) -> list[Segment]:
        linears = self._linears(skipped_blocks)
        return [segment for linear in linears for segment in self.linears[linear]]

    def _linears(self, skipped_blocks: Container[int] = ()) -> list[Linear]:
        linears = list(self.spec.input.linears)
        for index, block in enumerate(self.spec.blocks):
            linears += () if index in skipped_blocks else block.sublayer.linears
        return linears
