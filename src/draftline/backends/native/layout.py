"""Says which packed matrices a spec becomes, and in which formats, before any weight is read."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from draftline.backends.native import _kernels
from draftline.checkpoint.tensors import Tensor
from draftline.models.spec import Linear, ModelSpec

_BITS = _kernels.weight_formats()

WEIGHT_FORMATS = ("stored", *_BITS)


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

    def read(self, first: int, last: int) -> tuple[NDArray[np.uint8], _kernels.Dtype]:
        """The bytes of rows [first, last), and their type."""
        pieces = []
        for tensor in self.tensors:
            rows = tensor.shape[0]
            if first < rows and last > 0:
                pieces.append(tensor.read(max(first, 0), min(last, rows)).view(np.uint8))
            first, last = first - rows, last - rows
        joined = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        return joined, _kernels.Dtype[self.tensors[0].dtype]


def segments_of(tensors: Iterable[Tensor], weights: str) -> list[Segment]:
    """Neighbours of one dtype share a segment. With "stored", each keeps that as its format."""
    return [
        Segment(tuple(run), dtype.lower() if weights == "stored" else weights)
        for dtype, run in groupby(tensors, lambda tensor: tensor.dtype)
    ]


def at_least_8_bits(weights: str) -> str:
    """For the matrices where rounding errors count for most: the two tables, and a deep model's
    first and last layers. With an int4 output matrix, a draft's first choice is right 1.2 points
    less often."""
    return "w8a8" if weights in _BITS and _BITS[weights] < 8 else weights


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
        wide, depth = at_least_8_bits(weights), len(spec.layers)
        formats = dict.fromkeys(spec.input.linears, wide)
        for index, block in enumerate(spec.blocks):
            at_an_end = depth >= 8 and index // 2 in (0, depth - 1)
            formats |= dict.fromkeys(block.sublayer.linears, wide if at_an_end else weights)
        self.linears: dict[Linear, list[Segment]] = {
            linear: segments_of((tensors[weight.name] for weight in linear.weights), format)
            for linear, format in formats.items()
        }

        def table(name: str, shared: Segment | None) -> Segment:
            return (
                shared if shared and name not in tensors else segments_of([tensors[name]], wide)[0]
            )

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
        linears = list(self.spec.input.linears)
        for index, block in enumerate(self.spec.blocks):
            linears += () if index in skipped_blocks else block.sublayer.linears
        return [segment for linear in linears for segment in self.linears[linear]]
