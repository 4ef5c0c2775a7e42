"""Puts the extension's typed blocks together as a spec says, around matrices that are packed."""

from collections.abc import Iterable, Mapping

from draftline.backends.native import _kernels
from draftline.backends.native.layout import Layout, Segment
from draftline.checkpoint.tensors import Tensor
from draftline.models import spec

Matrices = Mapping[Segment, _kernels.Matrix]


def linear_of(
    segments: Iterable[Segment], biases: Iterable[Tensor], matrices: Matrices
) -> _kernels.Linear:
    values = [value for bias in biases for value in bias.read_f32().tolist()]
    return _kernels.Linear([matrices[segment] for segment in segments], values)


class Assembler:
    def __init__(self, layout: Layout, matrices: Matrices) -> None:
        self._layout, self._matrices = layout, matrices
        self._ropes: dict[spec.Rope, _kernels.Rope] = {}  # layers that share one share its angles

    def model(self) -> _kernels.ModelSpec:
        model = self._layout.spec
        return _kernels.ModelSpec(
            input=self._input(model.input),
            layers=[
                _kernels.Layer(self._block(layer.mixer), self._block(layer.feed_forward))
                for layer in model.layers
            ],
            final_norm=self._norm(model.final_norm),
            output=self._matrices[self._layout.output],
            logit_scale=model.logit_scale,
        )

    def _input(self, stage: spec.TokenInput) -> _kernels.TokenInput:
        tokens = _kernels.TokenInput(self._matrices[self._layout.embedding], stage.scale)
        match stage:
            case spec.ProjectedInput():
                return _kernels.ProjectedInput(tokens, self._linear(stage.projection))
            case spec.ConcatenatedInput():
                norms = self._norm(stage.embedding_norm), self._norm(stage.hidden_norm)
                return _kernels.ConcatenatedInput(tokens, *norms, stage.norm_before_residual)
        return tokens

    def _block(self, block: spec.Block) -> _kernels.Block:
        sublayer = self._sublayer(block.sublayer)
        return _kernels.Block(
            self._norm(block.norm), sublayer, self._norm(block.post_norm), block.scale
        )

    def _sublayer(self, sublayer: spec.Sublayer) -> _kernels.Sublayer:
        match sublayer:
            case spec.Attention():
                return _kernels.Attention(
                    qkv=self._linear(sublayer.qkv),
                    output=self._linear(sublayer.output),
                    heads=sublayer.heads,
                    kv_heads=sublayer.kv_heads,
                    head_dim=sublayer.head_dim,
                    scale=sublayer.scale,
                    window=sublayer.window,
                    rope=self._rope(sublayer.rope) if sublayer.rope else None,
                    query_norm=self._norm(sublayer.query_norm),
                    key_norm=self._norm(sublayer.key_norm),
                )
            case spec.Mlp():
                linears = self._linear(sublayer.gate_up), self._linear(sublayer.down)
                return _kernels.Mlp(*linears, _kernels.Activation[sublayer.activation])

    def _linear(self, linear: spec.Linear) -> _kernels.Linear:
        biases = (self._layout.tensors[bias.name] for bias in linear.biases)
        return linear_of(self._layout.linears[linear], biases, self._matrices)

    def _norm(self, norm: spec.Norm | None) -> _kernels.Norm:
        if norm is None:
            return _kernels.Norm([], 0)
        weight = self._layout.tensors[norm.weight.name].read_f32() + norm.offset
        return _kernels.Norm(weight.tolist(), norm.epsilon)

    def _rope(self, rope: spec.Rope) -> _kernels.Rope:
        return self._ropes.setdefault(rope, _kernels.Rope(rope.frequencies, rope.scale))
