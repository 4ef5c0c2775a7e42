"""Says which packed matrices a spec becomes, and in which formats, before any weight is read."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftline.backends.native import _kernels
from draftline.backends.native.recoding import RECODINGS, recoded
from draftline.checkpoint.tensors import BLOCK_TYPES, Tensor
from draftline.models.heads.spec import HeadSpec
from draftline.models.spec import (
    Attention,
    DeltaNet,
    Layer,
    Linear,
    Mlp,
    ModelSpec,
    Moe,
    PerLayerInput,
    Weight,
    parts_of,
)

_INT4_PARTS = {4: "w4a8", 5: "w5a8", 6: "w6a8"}
_NARROW = 1024  # inputs. Models with shorter rows lose far more to rounding
_FLOAT_FORMATS = ("f32", "f16", "bf16")
WEIGHT_FORMATS = ("stored", *_FLOAT_FORMATS, "int8", "w8a8", "int4")


class Role(Enum):
    """How much a matrix's rounding errors count, as the bits that `int4` gives it."""

    USUAL = 4
    SENSITIVE = 5
    """The values of attention, and the way down from an MLP."""
    OUTPUT = 6
    GATE = 0
    """Routers, and other gates of a few outputs. They are small, and are never quantised."""


@dataclass(frozen=True)
class Segment:
    """Stored matrices of one dtype, packed as one. A fused matrix is one or more of these."""

    tensors: tuple[Tensor, ...]
    format: str

    @property
    def outputs(self) -> int:
        return sum(tensor.shape[-2] for tensor in self.tensors)

    @property
    def inputs(self) -> int:
        return self.tensors[0].shape[-1]

    @property
    def experts(self) -> int:
        return math.prod(self.tensors[0].shape[:-2])

    @property
    def nbytes(self) -> int:
        return _kernels.Matrix.bytes_for(self.format, self.outputs, self.inputs, self.experts)

    @property
    def is_quantised_here(self) -> bool:
        return self.format not in _FLOAT_FORMATS and self.tensors[0].dtype not in BLOCK_TYPES

    def factors(self) -> list[float]:
        """What multiplies each expert's packed weights. It is empty if all are 1."""
        tensor = self.tensors[0]
        of_format = RECODINGS[tensor.dtype].factor if tensor.dtype in RECODINGS else 1
        stored = (tensor.expert(index).factor for index in range(self.experts))
        factors = [of_format * (factor.read_f32().item() if factor else 1) for factor in stored]
        return [] if set(factors) == {1} else factors

    def read(self, first: int, last: int, expert: int) -> tuple[NDArray[np.uint8], _kernels.Dtype]:
        """The bytes of rows [first, last), and their type."""
        pieces = []
        for tensor in self.tensors:
            rows = tensor.shape[-2]
            if first < rows and last > 0:
                values = tensor.expert(expert).read(max(first, 0), min(last, rows))
                pieces.append(values.view(np.uint8))
            first, last = first - rows, last - rows
        joined = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        if (dtype := self.tensors[0].dtype) in RECODINGS:
            joined = recoded(joined, dtype)
        return joined, _kernels.Dtype["BLOCKS" if dtype in BLOCK_TYPES else dtype]


def segment_of(tensor: Tensor, weights: str, role: Role = Role.USUAL) -> Segment:
    """Blocks keep their values, whatever `weights` says."""
    if tensor.dtype in RECODINGS:
        return Segment((tensor,), RECODINGS[tensor.dtype].format)
    if tensor.dtype in BLOCK_TYPES:
        return Segment((tensor,), tensor.dtype)
    if role is Role.GATE and weights not in _FLOAT_FORMATS:
        weights = "stored"
    if weights == "int4":
        return Segment((tensor,), _INT4_PARTS[min(role.value + (tensor.shape[-1] < _NARROW), 6)])
    named = {"stored": tensor.precision.lower(), "int8": "Q8_0"}
    return Segment((tensor,), named.get(weights, weights))


def _joined(segments: Iterable[Segment]) -> list[Segment]:
    """Neighbours of one format, dtype and factor become one."""

    def kind(segment: Segment) -> tuple[str, str, Tensor | None]:
        return segment.format, segment.tensors[0].dtype, segment.tensors[0].expert(0).factor

    return [
        Segment(tuple(tensor for segment in run for tensor in segment.tensors), format)
        for (format, *_), run in groupby(segments, kind)
    ]


def _roles(spec: ModelSpec, outside_layers: object) -> dict[Weight, Role]:
    """Of the matrices that are not usual."""
    attentions = [part for part in parts_of(spec, Attention) if part.kv_layer is None]
    sensitive = [part.qkv.weights[-1 - part.head_gates] for part in attentions]
    sensitive += [mlp.down.weights[0] for mlp in parts_of(spec, Mlp)]
    gates = [moe.router.weights[0] for moe in parts_of(spec, Moe)]
    gates += [part.qkv.weights[-1] for part in attentions if part.head_gates]
    gates += [mlp.gate_up.weights[-1] for mlp in parts_of(spec, Mlp) if mlp.gated]
    gates += [weight for net in parts_of(spec, DeltaNet) for weight in net.input.weights[-2:]]
    inputs = [weight for linear in parts_of(outside_layers, Linear) for weight in linear.weights]
    by_role = {Role.SENSITIVE: sensitive, Role.GATE: gates, Role.OUTPUT: inputs}
    return {weight: role for role, weights in by_role.items() for weight in weights}


def _blocks_of(layer: Layer, index: int, skipped_blocks: Container[int]) -> Iterator[object]:
    if 2 * index not in skipped_blocks:
        yield layer.mixer
    if 2 * index + 1 not in skipped_blocks:
        yield layer.feed_forward, layer.per_layer


class Layout:
    def __init__(
        self,
        spec: ModelSpec | HeadSpec,
        tensors: Mapping[str, Tensor],
        weights: str,
        target: "Layout | None" = None,
    ) -> None:
        """A head that has no embedding or output matrix among `tensors` uses its `target`'s."""
        self.head: HeadSpec | None = None
        self._outside_layers: tuple[object, ...] = ()
        if isinstance(spec, HeadSpec):
            self._outside_layers = spec.fusion, spec.state_projection, spec.clusters
            self.head, spec = spec, spec.decoder
        self.spec: ModelSpec = spec
        self.tensors = tensors
        self._outside_layers += (spec.input,)
        roles = _roles(spec, self._outside_layers)
        self.linears: dict[Linear, list[Segment]] = {
            linear: _joined(
                segment_of(tensors[weight.name], weights, roles.get(weight, Role.USUAL))
                for weight in linear.weights
            )
            for linear in parts_of(self.head or spec, Linear)
        }

        def table(name: str, shared: Segment | None) -> Segment:
            if shared and name not in tensors:
                return shared
            is_output = tensors[name] == tensors.get(self.spec.output.name)
            return segment_of(tensors[name], weights, Role.OUTPUT if is_output else Role.USUAL)

        self.embedding: Segment = table(
            spec.input.embedding.name, target.embedding if target else None
        )
        self.output: Segment = table(spec.output.name, target.output if target else None)
        self.per_layer_tables = [
            table(stage.table.name, None) for stage in parts_of(spec, PerLayerInput)
        ]

    def segments(self) -> list[Segment]:
        """In the order that a pass reads them. Tied tables are the same segment twice."""
        return [
            *self._segments(self.head or self.spec),
            self.output,
            self.embedding,
            *self.per_layer_tables,
        ]

    def sizes(self, skipped_blocks: Container[int] = ()) -> dict[str, Any]:
        """The fields of ModelInfo that say what a pass costs."""
        layers = enumerate(self.spec.layers)
        blocks = (block for at, layer in layers for block in _blocks_of(layer, at, skipped_blocks))
        parts = *self._outside_layers, *blocks
        density = max((moe.top_k / moe.count for moe in parts_of(parts, Moe)), default=1)
        shares = [(part, density if part.experts > 1 else 1) for part in self._segments(parts)]
        return {
            "pass_bytes": round(sum(part.nbytes * share for part, share in shares))
            + self.output.nbytes,
            "parameters": round(
                sum(part.experts * part.outputs * part.inputs * share for part, share in shares)
            ),
            "expert_bytes": sum(part.nbytes for part, _ in shares if part.experts > 1),
            "expert_density": density,
        }

    def _segments(self, parts: object) -> list[Segment]:
        return [segment for linear in parts_of(parts, Linear) for segment in self.linears[linear]]
