"""A model as data: an input stage, then layers of typed blocks.

A spec is made from a config alone. It names each tensor and gives its shape, and a back end binds
those names to a checkpoint's tensors when it loads the model.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Literal, TypeVar

Activation = Literal["silu", "gelu_tanh"]
Part = TypeVar("Part")


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Linear:
    """One or more matrices, each [outputs, inputs], that read the same input and run as one. For
    experts, each matrix and bias has one more axis in front. The last matrices may lack biases."""

    weights: tuple[Weight, ...]
    biases: tuple[Weight, ...] = ()


@dataclass(frozen=True)
class Norm:
    """RMSNorm, times `scale * (weight + offset)`."""

    weight: Weight
    epsilon: float
    offset: float = 0
    scale: float = 1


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
    value_norm_epsilon: float | None = None  # of one that has no weights
    sinks: Weight | None = None
    """For each head, a score that joins the softmax and has no value."""
    gated: bool = False
    """Each head's query is followed by a sigmoid gate for its result."""
    head_gates: bool = False
    """`qkv` ends with one sigmoid gate for each head's result."""
    keys_as_values: bool = False
    """`qkv` gives no values: they are the keys before their norm."""
    kv_layer: int | None = None
    """An earlier layer whose keys and values it reads. `qkv` then gives only queries."""
    scale_growth: float = 0
    """Queries grow by this times log(1 + floor(position / scale_period))."""
    scale_period: int = 1
    bidirectional: bool = False
    """A token also sees those that follow it in its pass, which must be a chain."""
    window_from_block: bool = False
    """In a block drafter, each mask's window starts where that of the block's first token does."""


@dataclass(frozen=True)
class ShortConvolution:
    """output(c * convolution(b * x)), where `input` gives b, c and x."""

    input: Linear
    output: Linear
    convolution: Weight  # [channels, 1, taps]
    convolution_bias: Weight | None


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """A gated delta net. A head's decay is exp(-exp(log_rates) * softplus(time + time_bias))."""

    input: Linear
    """It gives the queries, keys and values, the output gates, each head's beta, and its time."""
    output: Linear
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    tiled: bool
    """Value head h has key head h % key_heads, and not that of its group."""
    convolution: Weight  # [channels, 1, taps]
    log_rates: Weight
    time_bias: Weight
    norm: Norm  # over each head's result


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate(x)) * up(x))"""

    gate_up: Linear
    down: Linear
    activation: Activation
    gated: bool = False
    """`gate_up` has one more output, whose sigmoid scales the result."""


@dataclass(frozen=True, kw_only=True)
class Moe:
    """The weighted sum of the `top_k` experts with the highest scores."""

    router: Linear
    experts: Mlp
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalises: bool = True
    """The chosen experts' scores are made to sum to 1."""
    selection_bias: Weight | None = None
    """It is added to sigmoid scores, for the choice alone."""
    scale: float = 1
    expert_scales: Weight | None = None
    router_norm: Norm | None = None
    expert_norm: Norm | None = None
    swiglu_alpha: float = 1
    swiglu_limit: float = 0
    """If not 0, an expert has gate * sigmoid(alpha * gate) * (up + 1), both held to this first."""

    @property
    def count(self) -> int:
        return self.router.weights[0].shape[0]


@dataclass(frozen=True)
class Sum:
    """Blocks that read the same input and whose results are added."""

    terms: tuple["Block", ...]


@dataclass(frozen=True)
class PerLayerGate:
    """output(activation(gate(x)) * the `index`th of a PerLayerInput's vectors)"""

    gate: Linear
    output: Linear
    activation: Activation
    index: int


@dataclass(frozen=True)
class Convolved:
    """DFlash 2's: a causal convolution along the block before `inner`, and another after it. A
    tap's weight is `base` plus what `projection` of the token's input gives a channel's group."""

    inner: "Sublayer"
    projection: Linear  # to [2, taps, groups]
    base: Weight  # [2, taps, channels]


Sublayer = Attention | ShortConvolution | DeltaNet | Mlp | Moe | Sum | PerLayerGate | Convolved


@dataclass(frozen=True)
class Block:
    """residual = residual_scale * (residual + scale * post_norm(sublayer(norm(residual))))"""

    norm: Norm | None
    sublayer: Sublayer
    post_norm: Norm | None = None
    scale: float = 1
    residual_scale: Weight | None = None


@dataclass(frozen=True)
class Layer:
    mixer: Block
    """It carries information between tokens, and owns the layer's state in the cache."""
    feed_forward: Block
    per_layer: Block | None = None
    """It comes last, and is skipped whenever `feed_forward` is."""


@dataclass(frozen=True, kw_only=True)
class TokenInput:
    """A language model's input stage: residual = scale * embedding."""

    embedding: Weight
    scale: float = 1


@dataclass(frozen=True, kw_only=True)
class PerLayerInput(TokenInput):
    """Gemma 4's. It also gives each layer a small vector, from a table of its own and a projection
    of the embedding."""

    table: Weight
    projection: Linear
    norm: Norm


@dataclass(frozen=True, kw_only=True)
class ProjectedInput(TokenInput):
    """EAGLE-1's, MTP's and the assistant's:
    residual = projection([norm(embedding), norm(hidden state)])."""

    projection: Linear
    embedding_norm: Norm | None = None
    hidden_norm: Norm | None = None


@dataclass(frozen=True, kw_only=True)
class ContextInput(TokenInput):
    """A block drafter's. Tokens that come with a hidden state are context: every layer makes their
    keys and values from that state, and computes nothing else for them."""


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
    logit_cap: float = 0
    """If not 0, logits = cap * tanh(logits / cap)."""
    tied: bool = False
    """The embedding and the output matrix may be stored once, under either name."""
    context_length: int
    unused: frozenset[str] = frozenset()
    """Tensors that a checkpoint may hold, and that its model never reads."""

    @property
    def hidden_size(self) -> int:
        return self.output.shape[1]

    @property
    def blocks(self) -> list[Block]:
        """Block 2i is layer i's mixer, and 2i + 1 its feed-forward block."""
        return [block for layer in self.layers for block in (layer.mixer, layer.feed_forward)]


def parts_of(whole: object, kind: type[Part]) -> Iterator[Part]:
    """The outermost parts of one kind in a spec, or in any part of one."""
    if isinstance(whole, kind):
        yield whole
    elif isinstance(whole, tuple):
        for item in whole:
            yield from parts_of(item, kind)
    elif is_dataclass(whole) and not isinstance(whole, Weight | Rope):
        yield from parts_of(tuple(getattr(whole, field.name) for field in fields(whole)), kind)
