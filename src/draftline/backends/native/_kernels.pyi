"""The extension built from `csrc/`. It checks every argument, and raises ValueError."""

from collections.abc import Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

BAND: int
PAGE_SLOTS: int

def instruction_sets() -> list[str]: ...
def agrees_with_portable(instruction_set: str, /) -> bool: ...

class Format(Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    int8 = 3
    int4 = 4
    w8a8 = 5

class Activation(Enum):
    silu = 0
    gelu_tanh = 1

class Pool:
    def __init__(self, threads: int) -> None: ...

class Arena: ...

class Matrix:
    def __init__(
        self, arena: Arena, instruction_set: str, format: Format, outputs: int, inputs: int
    ) -> None: ...
    @staticmethod
    def bytes_for(format: Format, outputs: int, inputs: int) -> int: ...
    def fill(self, first: int, rows: NDArray[np.uint8], format: Format) -> None: ...

class Linear:
    def __init__(self, matrix: Matrix, bias: Sequence[float]) -> None: ...

class Projection:
    def __init__(self, linear: Linear, instruction_set: str, pool: Pool) -> None: ...
    def __call__(self, rows: NDArray[np.float32]) -> NDArray[np.float32]: ...

class Rope:
    def __init__(self, frequencies: Sequence[float], scale: float) -> None: ...

class Layer:
    def __init__(
        self,
        attention_norm: Sequence[float],
        qkv: Linear,
        query_norm: Sequence[float],
        key_norm: Sequence[float],
        rope: int,
        window: int,
        attention_out: Linear,
        attention_out_norm: Sequence[float],
        mlp_norm: Sequence[float],
        gate_up: Linear,
        down: Linear,
        down_norm: Sequence[float],
        token_norm: Sequence[float] = (),
        normed_residual: bool = False,
    ) -> None: ...

class Architecture:
    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        norm_epsilon: float,
        embedding_scale: float,
        query_scale: float,
        activation: Activation,
        ropes: Sequence[Rope],
        embedding: Matrix,
        layers: Sequence[Layer],
        final_norm: Sequence[float],
        output: Matrix,
        entry: Linear | None = None,
    ) -> None: ...

class Cache:
    @property
    def length(self) -> int: ...
    @property
    def pending(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def page_bytes(self) -> int: ...
    def fork(self, length: int) -> Cache: ...
    def keep(self, path: Sequence[int]) -> None: ...
    def truncate(self, length: int) -> None: ...

class Model:
    def __init__(self, architecture: Architecture, instruction_set: str, pool: Pool) -> None: ...
    @property
    def kv_bytes(self) -> int: ...
    def new_cache(self) -> Cache: ...
    def forward(
        self,
        batch: Sequence[
            tuple[object, Sequence[int], Sequence[int], Sequence[int], NDArray[np.float32] | None]
        ],
        hidden_layers: Sequence[int],
        skipped_blocks: Sequence[int] = (),
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]: ...
