"""Says which stored tensors make up each part of the layer loop, before any is read."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from draftline.backends.native._kernels import Format, Matrix
from draftline.backends.native.config import Config
from draftline.backends.native.tensors import Tensor, Tensors


@dataclass(frozen=True)
class Stack:
    """Stored matrices that read the same input, run as one."""

    parts: tuple[Tensor, ...]
    format: Format
    biases: tuple[Tensor, ...] = ()

    @classmethod
    def of(
        cls, parts: Sequence[Tensor], format: Format | None, biases: Sequence[Tensor | None] = ()
    ) -> "Stack":
        """With no format, it keeps what is stored."""
        return cls(tuple(parts), format or _common_format(parts), tuple(filter(None, biases)))

    @property
    def outputs(self) -> int:
        return sum(part.shape[0] for part in self.parts)

    @property
    def inputs(self) -> int:
        return self.parts[0].shape[1]

    @property
    def nbytes(self) -> int:
        return Matrix.bytes_for(self.format, self.outputs, self.inputs)

    def read(self, first: int, last: int) -> tuple[NDArray[np.uint8], Format]:
        """The bytes of rows [first, last), and their type."""
        stored = _common_format(self.parts)
        pieces = []
        for part in self.parts:
            if first < part.shape[0] and last > 0:
                read = part.read if part.format is stored else part.read_f32
                pieces.append(read(max(first, 0), min(last, part.shape[0])).view(np.uint8))
            first, last = first - part.shape[0], last - part.shape[0]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces), stored


@dataclass(frozen=True)
class LayerLayout:
    attention_norm: Tensor | None
    qkv: Stack
    query_norm: Tensor | None
    key_norm: Tensor | None
    attention_out: Stack
    attention_out_norm: Tensor | None
    mlp_norm: Tensor | None
    gate_up: Stack
    down: Stack
    down_norm: Tensor | None
    token_norm: Tensor | None = None
    normed_residual: bool = False

    def blocks(self) -> tuple[tuple[Stack, Stack], tuple[Stack, Stack]]:
        return (self.qkv, self.attention_out), (self.gate_up, self.down)


@dataclass(frozen=True)
class Layout:
    embedding: Stack
    layers: tuple[LayerLayout, ...]
    final_norm: Tensor | None
    output: Stack
    entry: Stack | None = None

    def layer_stacks(self, skipped_blocks: Container[int] = ()) -> Iterator[Stack]:
        yield from filter(None, [self.entry])
        for index, block in enumerate(it for layer in self.layers for it in layer.blocks()):
            yield from () if index in skipped_blocks else block

    def sizes(self, skipped_blocks: Container[int] = ()) -> tuple[int, int]:
        """`pass_bytes` and `parameters`, as in ModelInfo."""
        stacks = list(self.layer_stacks(skipped_blocks))
        parameters = sum(it.outputs * it.inputs for it in stacks)
        return sum(it.nbytes for it in (*stacks, self.output)), parameters

    def stacks(self) -> list[Stack]:
        """Each matrix once, in the order that a pass reads them."""
        return list(dict.fromkeys([*self.layer_stacks(), self.output, self.embedding]))


def lay_out(config: Config, tensors: Tensors, format: Format | None) -> Layout:
    """`format` is what the matrices become; None keeps what is stored."""
    family, hidden, inner = config.family, config.hidden_size, config.mlp_size
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim

    # Rounding errors count for most at the two ends of a model, so int4 keeps 8 bits there.
    finer, count = at_least_8_bits(format), len(config.layers)
    ends = ("model.layers.0.", f"model.layers.{count - 1}.") if count >= 8 else ()

    def stack(prefix: str, inputs: int, bias: bool, **outputs: int) -> Stack:
        if family.fused and len(outputs) > 1:
            outputs = {"qkv" if "q" in outputs else "gate_up": sum(outputs.values())}
        sizes = [(f"{prefix}.{name}_proj", size) for name, size in outputs.items()]
        parts = tuple(tensors.take(f"{name}.weight", size, inputs) for name, size in sizes)
        biases = tuple(tensors.take(f"{name}.bias", size) for name, size in sizes if bias)
        return Stack.of(parts, finer if prefix.startswith(ends) else format, biases)

    def head_norm(name: str) -> Tensor | None:
        return tensors.take(name, config.head_dim) if family.head_norms else None

    def layer(prefix: str) -> LayerLayout:
        def norm(name: str) -> Tensor:
            return tensors.take(f"{prefix}.{name}_layernorm.weight", hidden)

        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        return LayerLayout(
            attention_norm=norm("input"),
            qkv=stack(attention, hidden, config.qkv_bias, q=queries, k=keys, v=keys),
            query_norm=head_norm(f"{attention}.q_norm.weight"),
            key_norm=head_norm(f"{attention}.k_norm.weight"),
            attention_out=stack(attention, queries, config.attention_out_bias, o=hidden),
            attention_out_norm=norm("post_attention") if family.gemma else None,
            mlp_norm=norm("pre_feedforward" if family.gemma else "post_attention"),
            gate_up=stack(mlp, hidden, config.mlp_bias, gate=inner, up=inner),
            down=stack(mlp, inner, config.mlp_bias, down=hidden),
            down_norm=norm("post_feedforward") if family.gemma else None,
        )

    def table(name: str) -> Stack:
        return Stack.of([tensors.take(name, config.vocab_size, hidden)], finer)

    embedding_name, output_name = "model.embed_tokens.weight", "lm_head.weight"
    if config.tied and embedding_name not in tensors and output_name in tensors:
        embedding_name = output_name
    embedding = output = table(embedding_name)
    if not config.tied or output_name in tensors:
        output = table(output_name)
        if config.tied and _same_values(output, embedding):
            output = embedding
    layers = tuple(layer(f"model.layers.{index}") for index in range(len(config.layers)))
    layout = Layout(embedding, layers, tensors.take("model.norm.weight", hidden), output)
    tensors.check_all_taken(harmless=r"(?!model\.|lm_head\.)|.*rotary_emb")  # such as other heads
    return layout


def at_least_8_bits(format: Format | None) -> Format | None:
    return Format.w8a8 if format is Format.int4 else format


def _common_format(parts: Sequence[Tensor]) -> Format:
    return parts[0].format if len({part.format for part in parts}) == 1 else Format.f32


def _same_values(a: Stack, b: Stack) -> bool:
    """Some tied checkpoints store both tables. As in transformers, ones that differ stay apart."""
    spans = ((first, first + 1024) for first in range(0, a.outputs, 1024))
    return all(np.array_equal(a.read(*span)[0], b.read(*span)[0]) for span in spans)
