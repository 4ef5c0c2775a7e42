"""The extension built from `csrc/`. It checks every argument, and raises ValueError."""

from collections.abc import Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

BAND: int
PAGE_SLOTS: int

def instruction_sets() -> list[str]: ...
def agrees_with_portable(instruction_set: str, /) -> bool: ...
def weight_formats() -> list[str]:
    """A matrix may also have the format of any type in `BLOCK_TYPES`."""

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
        self, arena: Arena, instruction_set: str, format: str, outputs: int, inputs: int
    ) -> None: ...
    @staticmethod
    def bytes_for(format: str, outputs: int, inputs: int) -> int: ...
    def fill(self, first: int, rows: NDArray[np.uint8], dtype: Dtype) -> None: ...
    def read(self) -> NDArray[np.float32]: ...
    @property
    def packed(self) -> NDArray[np.uint8]:
        """Its memory, which may be written."""

class Linear:
    def __init__(self, segments: Sequence[Matrix], bias: Sequence[float]) -> None: ...

class Projection:
    def __init__(self, linear: Linear, instruction_set: str, pool: Pool) -> None: ...
    def __call__(self, rows: NDArray[np.float32]) -> NDArray[np.float32]: ...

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
    ) -> None: ...

class Mlp(Sublayer):
    def __init__(self, gate_up: Linear, down: Linear, activation: Activation) -> None: ...

class Block:
    def __init__(
        self, norm: Norm, sublayer: Sublayer, post_norm: Norm, scale: float = 1
    ) -> None: ...

class Layer:
    def __init__(self, mixer: Block, feed_forward: Block) -> None: ...

class TokenInput:
    def __init__(self, embedding: Matrix, scale: float) -> None: ...

class ProjectedInput(TokenInput):
    def __init__(self, tokens: TokenInput, projection: Linear) -> None: ...

class ConcatenatedInput(TokenInput):
    def __init__(
        self,
        tokens: TokenInput,
        embedding_norm: Norm,
        hidden_norm: Norm,
        norm_before_residual: bool,
    ) -> None: ...

class ModelSpec:
    def __init__(
        self,
        input: TokenInput,
        layers: Sequence[Layer],
        final_norm: Norm,
        output: Matrix,
        logit_scale: float = 1,
    ) -> None: ...

class KvCache:
    @property
    def length(self) -> int: ...
    @property
    def pending(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def page_bytes(self) -> int: ...
    def fork(self, length: int) -> KvCache: ...
    def keep(self, path: Sequence[int]) -> None: ...
    def truncate(self, length: int) -> None: ...

class Model:
    def __init__(self, spec: ModelSpec, instruction_set: str, pool: Pool) -> None: ...
    @property
    def kv_bytes(self) -> int: ...
    def new_cache(self) -> KvCache: ...
    def forward(
        self,
        batch: Sequence[
            tuple[object, Sequence[int], Sequence[int], Sequence[int], NDArray[np.float32] | None]
        ],
        hidden_layers: Sequence[int],
        skipped_blocks: Sequence[int] = (),
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]: ...
