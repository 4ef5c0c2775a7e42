"""A model as data: an input stage, then layers of typed blocks.

A spec is made from a config alone. It names each tensor and gives its shape, and a back end binds
those names to a checkpoint's tensors when it loads the model.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Literal

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Linear:
    """One or more matrices, each [outputs, inputs], that read the same input and run as one."""

    weights: tuple[Weight, ...]
    biases: tuple[Weight, ...] = ()


@dataclass(frozen=True)
class Norm:
    """RMSNorm, scaled by `weight + offset`."""

    weight: Weight
    epsilon: float
    offset: float = 0


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians a position, for each pair that rotates
    scale: float  # on cos and sin
    context_length: int


@dataclass(frozen=True, kw_only=True)
class Attention:
    qkv: Linear
    output: Linear
    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # on the queries
    rope: Rope | None
    window: int = 0  # 0 is full attention
    query_norm: Norm | None = None  # over each head
    key_norm: Norm | None = None

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.qkv, self.output


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate(x)) * up(x))"""

    gate_up: Linear
    down: Linear
    activation: Activation

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.gate_up, self.down


Sublayer = Attention | Mlp


@dataclass(frozen=True)
class Block:
    """residual += scale * post_norm(sublayer(norm(residual)))"""

    norm: Norm | None
    sublayer: Sublayer
    post_norm: Norm | None = None
    scale: float = 1


@dataclass(frozen=True)
class Layer:
    mixer: Block
    """It carries information between tokens, and owns the layer's state in the cache."""
    feed_forward: Block


@dataclass(frozen=True, kw_only=True)
class TokenInput:
    """A language model's input stage: residual = scale * embedding."""

    embedding: Weight
    scale: float = 1

    @property
    def linears(self) -> tuple[Linear, ...]:
        return ()


@dataclass(frozen=True, kw_only=True)
class ProjectedInput(TokenInput):
    """EAGLE-1's: residual = projection([embedding, hidden state])."""

    projection: Linear

    @property
    def linears(self) -> tuple[Linear, ...]:
        return (self.projection,)


@dataclass(frozen=True, kw_only=True)
class ConcatenatedInput(TokenInput):
    """EAGLE-3's: residual = hidden state, and the first block, which has no norm of its own, reads
    [norm(embedding), norm(hidden state)]."""

    embedding_norm: Norm
    hidden_norm: Norm
    norm_before_residual: bool


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    input: TokenInput
    layers: tuple[Layer, ...]
    final_norm: Norm | None
    output: Weight
    logit_scale: float = 1
    tied: bool = False
    """The embedding and the output matrix may be stored once, under either name."""
    context_length: int

    @property
    def hidden_size(self) -> int:
        return self.input.embedding.shape[1]

    @property
    def blocks(self) -> list[Block]:
        """Block 2i is layer i's mixer, and 2i + 1 its feed-forward block."""
        return [block for layer in self.layers for block in (layer.mixer, layer.feed_forward)]


def weights_of(part: object) -> Iterator[Weight]:
    """Every weight in a spec, or in any part of one."""
    if isinstance(part, Weight):
        yield part
    elif isinstance(part, tuple):
        for item in part:
            yield from weights_of(item)
    elif is_dataclass(part):
        yield from weights_of(tuple(getattr(part, field.name) for field in fields(part)))
