"""A head's arithmetic in PyTorch, for drafting and for training alike."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor
from torch.nn import functional

from draftline.models.heads.spec import HeadSpec
from draftline.models.spec import (
    Attention,
    Block,
    ConcatenatedInput,
    Convolved,
    Linear,
    Mlp,
    Moe,
    Norm,
    ProjectedInput,
    Sum,
)

Attend = Callable[[int, Tensor, list[Tensor]], Tensor]
"""Given a layer, its queries, and its new keys and values if it has any. Each is
[batch, heads, tokens, dim]."""


class HeadNetwork:
    """It holds no weights of its own: `weights` go by their names in the spec."""

    def __init__(self, spec: HeadSpec, weights: Mapping[str, Tensor]) -> None:
        self._spec, self._weights = spec, weights

    def fuse(self, features: Tensor) -> Tensor:
        """The first step's inputs, from the target's states joined end to end."""
        if (fusion := self._spec.fusion) is None:
            return features
        if norms := fusion.layer_norms:
            features = torch.cat(list(map(self._norm, features.chunk(len(norms), -1), norms)), -1)
        (states,) = self.linear(fusion.projection, self._norm(features, fusion.joint_norm))
        return self._norm(states, fusion.post_norm)

    def step(
        self, embeddings: Tensor, states: Tensor, positions: Tensor, attend: Attend
    ) -> tuple[Tensor, Tensor]:
        """The next step's inputs, and what the output matrix reads: all [batch, tokens, size]. For
        a block drafter, `states` are the new context, and `positions` begin with theirs."""
        spec, stage = self._spec, self._spec.decoder.input
        if stage.scale != 1:
            embeddings = embeddings * stage.scale
        first_input = context = None
        if isinstance(stage, ProjectedInput | ConcatenatedInput):
            normed = self._norm(states, stage.hidden_norm)
            joined = torch.cat([self._norm(embeddings, stage.embedding_norm), normed], -1)
            if isinstance(stage, ProjectedInput):
                (residual,) = self.linear(stage.projection, joined)
            else:
                residual, first_input = normed if stage.norm_before_residual else states, joined
        else:
            residual, context = embeddings, states

        for index, block in enumerate(spec.decoder.blocks):
            inputs = residual if index or first_input is None else first_input
            attention = partial(self._attention, context, positions, partial(attend, index // 2))
            residual = residual + self._block(block, inputs, attention)
            if block.residual_scale:
                residual = residual * self._weights[block.residual_scale.name]
        normed = self._norm(residual, spec.decoder.final_norm)
        if spec.state_projection:
            return self.linear(spec.state_projection, normed)[0], normed
        return normed if spec.normed_state else residual, normed

    def linear(self, linear: Linear, inputs: Tensor, *expert: int) -> list[Tensor]:
        """One result for each of its matrices."""
        return [
            functional.linear(
                inputs,
                self._weights[weight.name][expert] if expert else self._weights[weight.name],
                self._weights[bias.name] if bias else None,
            )
            for weight, bias in zip_longest(linear.weights, linear.biases)
        ]

    def _block(
        self, block: Block, inputs: Tensor, attention: Callable[[Attention, Tensor], Tensor]
    ) -> Tensor:
        inputs = self._norm(inputs, block.norm)
        match sublayer := block.sublayer:
            case Attention():
                result = attention(sublayer, inputs)
            case Mlp():
                result = self._mlp(sublayer, inputs)
            case Moe():
                result = self._moe(sublayer, inputs)
            case Convolved():
                base = self._weights[sublayer.base.name]
                added = self.linear(sublayer.projection, inputs)[0].unflatten(
                    -1, (*base.shape[:2], -1)
                )
                taps = base + added.repeat_interleave(base.shape[-1] // added.shape[-1], -1)
                mixed = _convolve(inputs, taps[:, :, 0])
                result = self._block(Block(None, sublayer.inner), mixed, attention)
                result = _convolve(result, taps[:, :, 1])
            case Sum():
                terms = [self._block(term, inputs, attention) for term in sublayer.terms]
                result = torch.stack(terms).sum(0)
        return self._norm(result, block.post_norm)

    def _attention(
        self,
        context: Tensor | None,
        positions: Tensor,
        attend: Callable[[Tensor, list[Tensor]], Tensor],
        attention: Attention,
        inputs: Tensor,
    ) -> Tensor:
        rope, count = attention.rope, inputs.shape[1]
        assert rope
        frequencies = inputs.new_tensor(rope.frequencies, dtype=torch.float)
        angles, pairs = positions[:, None, :, None] * frequencies, len(rope.frequencies)
        cos, sin = angles.cos() * rope.scale, angles.sin() * rope.scale

        def rotated(vectors: Tensor, norm: Norm | None) -> Tensor:
            vectors = self._norm(vectors, norm)
            x, y, rest = vectors.tensor_split([pairs, 2 * pairs], -1)
            return torch.cat([x * cos - y * sin, y * cos + x * sin, rest], -1).to(vectors.dtype)

        inputs = inputs if context is None else torch.cat([context, inputs], 1)
        queries, *stored = self.linear(attention.qkv, inputs)
        queries = queries.unflatten(-1, (attention.heads, -1)).transpose(1, 2)
        queries, gates = queries.tensor_split([attention.head_dim], -1)
        if stored := [
            part.unflatten(-1, (attention.kv_heads, -1)).transpose(1, 2) for part in stored
        ]:
            stored[0] = rotated(stored[0], attention.key_norm)
        queries = rotated(queries, attention.query_norm)[:, :, inputs.shape[1] - count :]
        attended = attend(queries * (attention.scale * attention.head_dim**0.5), stored)
        if attention.gated:
            attended = attended * gates.sigmoid()
        return self.linear(attention.output, attended.transpose(1, 2).flatten(2))[0]

    def _mlp(self, mlp: Mlp, inputs: Tensor, *expert: int) -> Tensor:
        gate, up, *own_gate = self.linear(mlp.gate_up, inputs, *expert)
        silu = mlp.activation == "silu"
        gate = functional.silu(gate) if silu else functional.gelu(gate, approximate="tanh")
        (result,) = self.linear(mlp.down, gate * up, *expert)
        return result * own_gate[0].sigmoid() if mlp.gated else result

    def _moe(self, moe: Moe, inputs: Tensor) -> Tensor:
        """Qwen's routing, which is all that a head has."""
        tokens = inputs.flatten(0, 1)
        scores, experts = self.linear(moe.router, tokens)[0].float().softmax(-1).topk(moe.top_k)
        scores, result = functional.normalize(scores, 1).to(tokens.dtype), torch.zeros_like(tokens)
        for expert in experts.unique().tolist():
            rows, ranks = (experts == expert).nonzero(as_tuple=True)
            terms = self._mlp(moe.experts, tokens[rows], expert) * scores[rows, ranks, None]
            result.index_add_(0, rows, terms)
        return result.view_as(inputs)

    def _norm(self, states: Tensor, norm: Norm | None) -> Tensor:
        if norm is None:
            return states
        weight = self._weights[norm.weight.name]
        normed = functional.rms_norm(states.float(), weight.shape, None, norm.epsilon)
        if norm.offset:
            return (normed * (weight.float() + norm.offset)).to(weight.dtype)
        return normed.to(weight.dtype) * weight


def _convolve(values: Tensor, taps: Tensor) -> Tensor:
    """`taps` is [batch, tokens, taps, size], and tap i weighs the token i places earlier."""
    count, reach = values.shape[1], taps.shape[2]
    earlier = [functional.pad(values, (0, 0, tap, 0))[:, :count] for tap in range(reach)]
    return (torch.stack(earlier, 2) * taps).sum(2)
