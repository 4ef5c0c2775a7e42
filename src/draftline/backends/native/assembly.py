"""Puts the extension's typed blocks together as a spec says, around matrices that are packed."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from draftline.backends.native import _kernels
from draftline.backends.native.layout import Layout, Segment
from draftline.checkpoint.tensors import Tensor
from draftline.models import spec
from draftline.models.heads.spec import FeatureFusion

Matrices = Mapping[Segment, _kernels.Matrix]


def linear_of(
    segments: Sequence[Segment], biases: Iterable[Tensor], matrices: Matrices
) -> _kernels.Linear:
    parts = [bias.read_f32() for bias in biases]
    values = np.concatenate(parts, axis=-1).ravel().tolist() if parts else []
    if parts:
        values += [0] * (sum(part.experts * part.outputs for part in segments) - len(values))
    return _kernels.Linear([matrices[segment] for segment in segments], values)


class Assembler:
    def __init__(self, layout: Layout, matrices: Matrices) -> None:
        self._layout, self._matrices = layout, matrices
        self._ropes: dict[spec.Rope, _kernels.Rope] = {}  # layers that share one share its angles

    def model(self, output: _kernels.OutputStage, head: _kernels.HeadSpec) -> _kernels.ModelSpec:
        model = self._layout.spec
        layers = [self._layer(layer) for layer in model.layers]
        return _kernels.ModelSpec(
            self._input(model.input), layers, self._norm(model.final_norm), output, head
        )

    def output(self, token_ids: NDArray[np.int64] | None) -> _kernels.OutputStage:
        model, head = self._layout.spec, self._layout.head
        clusters = head.clusters if head else None
        return _kernels.OutputStage(
            self._matrices[self._layout.output],
            model.logit_scale,
            model.logit_cap,
            None if token_ids is None else token_ids.astype(np.int32),
            model.input.embedding.shape[0],
            self._linear(clusters.centroids) if clusters else None,
            clusters.top_k if clusters else 0,
        )

    def head(self, target: _kernels.Model | None) -> _kernels.HeadSpec:
        if not (head := self._layout.head):
            return _kernels.HeadSpec()
        return _kernels.HeadSpec(
            self._fusion(head.fusion) if head.fusion else None,
            head.normed_state,
            self._linear(head.state_projection) if head.state_projection else None,
            target if head.reads_target_cache else None,
        )

    def _fusion(self, fusion: FeatureFusion) -> _kernels.Fusion:
        return _kernels.Fusion(
            [*map(self._norm, fusion.layer_norms)],
            self._norm(fusion.joint_norm),
            self._linear(fusion.projection),
            self._norm(fusion.post_norm),
        )

    def _input(self, stage: spec.TokenInput) -> _kernels.TokenInput:
        tokens = _kernels.TokenInput(self._matrices[self._layout.embedding], stage.scale)
        match stage:
            case spec.ProjectedInput():
                norms = self._norm(stage.embedding_norm), self._norm(stage.hidden_norm)
                return _kernels.ProjectedInput(tokens, self._linear(stage.projection), *norms)
            case spec.ContextInput():
                return _kernels.ContextInput(tokens)
            case spec.ConcatenatedInput():
                norms = self._norm(stage.embedding_norm), self._norm(stage.hidden_norm)
                return _kernels.ConcatenatedInput(tokens, *norms, stage.norm_before_residual)
            case spec.PerLayerInput():
                table = self._matrices[self._layout.per_layer_tables[0]]
                projection, norm = self._linear(stage.projection), self._norm(stage.norm)
                return _kernels.PerLayerInput(tokens, table, projection, norm)
        return tokens

    def _layer(self, layer: spec.Layer) -> _kernels.Layer:
        feed_forward = filter(None, (layer.feed_forward, layer.per_layer))
        return _kernels.Layer(self._block(layer.mixer), [*map(self._block, feed_forward)])

    def _block(self, block: spec.Block) -> _kernels.Block:
        norm, post_norm = self._norm(block.norm), self._norm(block.post_norm)
        scales = block.scale, *self._vector(block.residual_scale)
        return _kernels.Block(norm, self._sublayer(block.sublayer), post_norm, *scales)

    def _sublayer(self, part: spec.Sublayer) -> _kernels.Sublayer:
        linear = self._linear
        match part:
            case spec.Attention():
                return self._attention(part)
            case spec.ShortConvolution():
                convolution = self._convolution(part.convolution, part.convolution_bias)
                return _kernels.ShortConvolution(
                    linear(part.input), linear(part.output), convolution
                )
            case spec.DeltaNet():
                return self._delta_net(part)
            case spec.Mlp():
                activation = _kernels.Activation[part.activation]
                return _kernels.Mlp(linear(part.gate_up), linear(part.down), activation)
            case spec.Moe():
                return self._moe(part)
            case spec.Sum():
                return _kernels.Sum([*map(self._block, part.terms)])
            case spec.Convolved():
                inner, base = self._sublayer(part.inner), self._values(part.base)
                return _kernels.Convolved(
                    inner, linear(part.projection), base.ravel().tolist(), base.shape[1]
                )
            case spec.PerLayerGate():
                activation = _kernels.Activation[part.activation]
                return _kernels.PerLayerGate(
                    linear(part.gate), linear(part.output), activation, part.index
                )

    def _attention(self, attention: spec.Attention) -> _kernels.Attention:
        epsilon, layout = attention.value_norm_epsilon, self._layout
        never_slides = attention.window >= layout.spec.context_length and not layout.head
        return _kernels.Attention(
            qkv=self._linear(attention.qkv),
            output=self._linear(attention.output),
            heads=attention.heads,
            kv_heads=attention.kv_heads,
            head_dim=attention.head_dim,
            scale=attention.scale,
            window=0 if never_slides else attention.window,
            rope=self._rope(attention.rope) if attention.rope else None,
            query_norm=self._norm(attention.query_norm),
            key_norm=self._norm(attention.key_norm),
            value_norm=_kernels.Norm([1] * attention.head_dim if epsilon else [], epsilon or 0),
            sinks=self._vector(attention.sinks),
            gated=attention.gated,
            head_gates=attention.head_gates,
            keys_as_values=attention.keys_as_values,
            kv_layer=-1 if attention.kv_layer is None else attention.kv_layer,
            scale_growth=attention.scale_growth,
            scale_period=attention.scale_period,
            bidirectional=attention.bidirectional,
            window_from_block=attention.window_from_block,
        )

    def _delta_net(self, net: spec.DeltaNet) -> _kernels.DeltaNet:
        return _kernels.DeltaNet(
            input=self._linear(net.input),
            output=self._linear(net.output),
            key_heads=net.key_heads,
            value_heads=net.value_heads,
            key_dim=net.key_dim,
            value_dim=net.value_dim,
            tiled=net.tiled,
            convolution=self._convolution(net.convolution, None),
            rates=np.exp(self._values(net.log_rates), dtype=np.float64).tolist(),
            time_bias=self._vector(net.time_bias),
            norm=self._norm(net.norm),
        )

    def _convolution(self, weight: spec.Weight, bias: spec.Weight | None) -> _kernels.Convolution:
        by_tap = self._values(weight).T.ravel().tolist()
        return _kernels.Convolution(by_tap, self._vector(bias), weight.shape[-1])

    def _moe(self, moe: spec.Moe) -> _kernels.Moe:
        scales = self._vector(moe.expert_scales) or [1] * moe.count
        routing = _kernels.Routing(
            top_k=moe.top_k,
            sigmoid=moe.scoring == "sigmoid",
            normalises=moe.normalises,
            selection_bias=self._vector(moe.selection_bias),
            scales=[moe.scale * scale for scale in scales],
            norm=self._norm(moe.router_norm),
        )
        experts = _kernels.Experts(
            gate_up=self._linear(moe.experts.gate_up),
            down=self._linear(moe.experts.down),
            activation=_kernels.Activation[moe.experts.activation],
            alpha=moe.swiglu_alpha,
            limit=moe.swiglu_limit,
            norm=self._norm(moe.expert_norm),
        )
        return _kernels.Moe(self._linear(moe.router), routing, experts)

    def _values(self, weight: spec.Weight) -> NDArray[np.float32]:
        return self._layout.tensors[weight.name].read_f32()

    def _vector(self, weight: spec.Weight | None) -> list[float]:
        return self._values(weight).tolist() if weight else []

    def _linear(self, linear: spec.Linear) -> _kernels.Linear:
        biases = (self._layout.tensors[bias.name] for bias in linear.biases)
        return linear_of(self._layout.linears[linear], biases, self._matrices)

    def _norm(self, norm: spec.Norm | None) -> _kernels.Norm:
        if norm is None:
            return _kernels.Norm([], 0)
        weight = (self._values(norm.weight) + norm.offset) * norm.scale
        return _kernels.Norm(weight.tolist(), norm.epsilon)

    def _rope(self, rope: spec.Rope) -> _kernels.Rope:
        return self._ropes.setdefault(rope, _kernels.Rope(rope.frequencies, rope.scale))
