"""The extension built from `csrc/`. It checks every argument, and raises ValueError."""

from collections.abc import Sequence
from enum import Enum
from typing import Final

import numpy as np
from numpy.typing import NDArray

from draftline.backends.model import SequenceInput

BAND: int
PAGE_SLOTS: int
WINDOW_SLACK: int

def instruction_sets() -> list[str]: ...
def agrees_with_portable(instruction_set: str, /) -> bool: ...

class Dtype(Enum):
    F32 = 0
    F16 = 1
    BF16 = 2
    BLOCKS = 3

class Activation(Enum):
    silu = 0
    gelu_tanh = 1

class Pool:
    def __init__(self, threads: int) -> None: ...

class Arena: ...

class Matrix:
    def __init__(
        self,
        arena: Arena,
        instruction_set: str,
        format: str,
        outputs: int,
        inputs: int,
        experts: int = 1,
        factors: Sequence[float] = (),
    ) -> None: ...
    @staticmethod
    def bytes_for(format: str, outputs: int, inputs: int, experts: int = 1) -> int: ...
    def fill(self, first: int, rows: NDArray[np.uint8], dtype: Dtype, expert: int = 0) -> None: ...
    @property
    def packed(self) -> NDArray[np.uint8]:
        """Its memory, which may be written."""

class Linear:
    def __init__(self, segments: Sequence[Matrix], bias: Sequence[float]) -> None: ...

class Rope:
    def __init__(self, frequencies: Sequence[float], scale: float) -> None: ...

class Norm:
    def __init__(self, weight: Sequence[float], epsilon: float) -> None: ...

class Sublayer: ...

class Attention(Sublayer):
    def __init__(
        self,
        qkv: Linear,
        output: Linear,
        heads: int,
        kv_heads: int,
        head_dim: int,
        scale: float,
        window: int,
        rope: Rope | None,
        query_norm: Norm,
        key_norm: Norm,
        value_norm: Norm = ...,
        sinks: Sequence[float] = (),
        gated: bool = False,
        keys_as_values: bool = False,
        kv_layer: int = -1,
        scale_growth: float = 0,
        scale_period: int = 1,
        bidirectional: bool = False,
        head_gates: bool = False,
        window_from_block: bool = False,
    ) -> None: ...

class Convolution:
    def __init__(self, weights: Sequence[float], bias: Sequence[float], taps: int) -> None: ...

class ShortConvolution(Sublayer):
    def __init__(self, input: Linear, output: Linear, convolution: Convolution) -> None: ...

class DeltaNet(Sublayer):
    def __init__(
        self,
        input: Linear,
        output: Linear,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        tiled: bool,
        convolution: Convolution,
        rates: Sequence[float],
        time_bias: Sequence[float],
        norm: Norm,
    ) -> None: ...

class Routing:
    def __init__(
        self,
        top_k: int,
        sigmoid: bool,
        normalises: bool,
        selection_bias: Sequence[float],
        scales: Sequence[float],
        norm: Norm,
    ) -> None: ...

class Experts:
    def __init__(
        self,
        gate_up: Linear,
        down: Linear,
        activation: Activation,
        alpha: float,
        limit: float,
        norm: Norm,
    ) -> None: ...

class Moe(Sublayer):
    def __init__(self, router: Linear, routing: Routing, experts: Experts) -> None: ...

class PerLayerGate(Sublayer):
    def __init__(
        self, gate: Linear, output: Linear, activation: Activation, index: int
    ) -> None: ...

class Convolved(Sublayer):
    def __init__(
        self, inner: Sublayer, projection: Linear, base: Sequence[float], taps: int
    ) -> None: ...

class Sum(Sublayer):
    def __init__(self, terms: Sequence[Block]) -> None: ...

class Mlp(Sublayer):
    def __init__(self, gate_up: Linear, down: Linear, activation: Activation) -> None: ...

class Block:
    def __init__(
        self,
        norm: Norm,
        sublayer: Sublayer,
        post_norm: Norm,
        scale: float = 1,
        residual_scale: float = 1,
    ) -> None: ...

class Layer:
    def __init__(self, mixer: Block, feed_forward: Sequence[Block]) -> None: ...

class TokenInput:
    def __init__(self, embedding: Matrix, scale: float) -> None: ...

class ProjectedInput(TokenInput):
    def __init__(
        self, tokens: TokenInput, projection: Linear, embedding_norm: Norm, hidden_norm: Norm
    ) -> None: ...

class ContextInput(TokenInput):
    def __init__(self, tokens: TokenInput) -> None: ...

class ConcatenatedInput(TokenInput):
    def __init__(
        self,
        tokens: TokenInput,
        embedding_norm: Norm,
        hidden_norm: Norm,
        norm_before_residual: bool,
    ) -> None: ...

class PerLayerInput(TokenInput):
    def __init__(
        self, tokens: TokenInput, table: Matrix, projection: Linear, norm: Norm
    ) -> None: ...

class OutputStage:
    def __init__(
        self,
        matrix: Matrix,
        scale: float = 1,
        cap: float = 0,
        token_ids: NDArray[np.int32] | None = None,
        vocab_size: int = 0,
        centroids: Linear | None = None,
        top_clusters: int = 0,
    ) -> None: ...

class Readout:
    def __init__(
        self, blocks: Sequence[Linear], output: OutputStage, instruction_set: str, pool: Pool
    ) -> None: ...
    def __call__(
        self, states: NDArray[np.float32], bands: NDArray[np.int32] | None = None
    ) -> NDArray[np.float32]: ...

class Fusion:
    def __init__(
        self, layer_norms: Sequence[Norm], joint_norm: Norm, projection: Linear, post_norm: Norm
    ) -> None: ...

class HeadSpec:
    def __init__(
        self,
        fusion: Fusion | None = None,
        normed_state: bool = False,
        state_projection: Linear | None = None,
        cache_of: Model | None = None,
    ) -> None: ...

class ModelSpec:
    def __init__(
        self,
        input: TokenInput,
        layers: Sequence[Layer],
        final_norm: Norm,
        output: OutputStage,
        head: HeadSpec = ...,
    ) -> None: ...

class KvCache:
    length: Final[int]
    pending: Final[int]
    nbytes: Final[int]
    groups: Final[list[tuple[int, int]]]
    """Each cache group's window and the bytes of its page. The first has no window."""
    record_bytes: Final[int]
    matrix_bytes: Final[int]
    backlog: Final[int]
    def allocate(self, length: int, backlog: int) -> None: ...
    def buffers(self) -> list[NDArray[np.uint8]]:
        """The first group's pages, then those that the windows read, then any matrices and
        records. They are valid until it changes."""
    def restorable(self, length: int) -> int: ...
    def fork(self, length: int) -> KvCache: ...
    def keep(self, path: Sequence[int]) -> None: ...
    def truncate(self, length: int) -> None: ...

class Model:
    def __init__(self, spec: ModelSpec, instruction_set: str, pool: Pool) -> None: ...
    kv_bytes: Final[int]
    def new_cache(self) -> KvCache: ...
    def forward(
        self,
        batch: Sequence[SequenceInput],
        hidden_layers: Sequence[int],
        skipped_blocks: Sequence[int] = (),
    ) -> tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.float32]]:
        """Returns the fields of an `Output`, for the whole batch."""
