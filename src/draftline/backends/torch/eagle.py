"""An EAGLE head's arithmetic in PyTorch, for drafting and for training alike."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor
from torch.nn import functional

from draftline.models.heads.eagle import EagleSpec
from draftline.models.spec import Attention, ConcatenatedInput, Linear, Mlp, Norm, ProjectedInput

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""Given a layer and its new queries, keys and values, each [batch, heads, tokens, dim]."""


class EagleNetwork:
    """It holds no weights of its own: `weights` go by their names in the spec."""

    def __init__(self, spec: EagleSpec, weights: Mapping[str, Tensor]) -> None:
        self._spec, self._weights = spec, weights

    def fuse(self, features: Tensor) -> Tensor:
        """The first step's inputs, from the target's states joined end to end."""
        if (fusion := self._spec.fusion) is None:
            return features
        if norms := fusion.layer_norms:
            features = torch.cat(list(map(self._norm, features.chunk(len(norms), -1), norms)), -1)
        features = self._norm(features, fusion.joint_norm)
        return functional.linear(features, self._weights[fusion.projection.name])

    def step(
        self, embeddings: Tensor, states: Tensor, positions: Tensor, attend: Attend
    ) -> tuple[Tensor, Tensor]:
        """The next step's inputs, and what the output matrix reads: all [batch, tokens, size]."""
        decoder = self._spec.decoder
        residual, first_input = self._input_stage(embeddings, states)
        for index, block in enumerate(decoder.blocks):
            inputs = self._norm(residual, block.norm) if index else first_input
            match block.sublayer:
                case Attention() as attention:
                    result = self._attention(
                        attention, inputs, positions, partial(attend, index // 2)
                    )
                case Mlp() as mlp:
                    result = self._mlp(mlp, inputs)
            residual = residual + result
        normed = self._norm(residual, decoder.final_norm)
        return normed if self._spec.output_norm else residual, normed

    def _input_stage(self, embeddings: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """The residual stream, and the first block's input."""
        stage = self._spec.decoder.input
        if isinstance(stage, ProjectedInput):
            (residual,) = self._linear(stage.projection, torch.cat([embeddings, states], -1))
            return residual, residual
        assert isinstance(stage, ConcatenatedInput)
        normed = self._norm(states, stage.hidden_norm)
        joined = torch.cat([self._norm(embeddings, stage.embedding_norm), normed], -1)
        return normed if stage.norm_before_residual else states, joined

    def _attention(
        self, attention: Attention, inputs: Tensor, positions: Tensor, attend: Callable[..., Tensor]
    ) -> Tensor:
        rope = attention.rope
        assert rope
        frequencies = inputs.new_tensor(rope.frequencies, dtype=torch.float)
        angles = positions[:, None, :, None] * frequencies
        cos, sin = angles.cos() * rope.scale, angles.sin() * rope.scale

        def rotated(vectors: Tensor, norm: Norm | None) -> Tensor:
            vectors = self._norm(vectors, norm)
            x, y = vectors.chunk(2, -1)
            return torch.cat([x * cos - y * sin, y * cos + x * sin], -1).to(vectors.dtype)

        queries, keys, values = (
            part.unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
            for part in self._linear(attention.qkv, inputs)
        )
        queries, keys = rotated(queries, attention.query_norm), rotated(keys, attention.key_norm)
        attended = attend(queries, keys, values).transpose(1, 2).flatten(2)
        return self._linear(attention.output, attended)[0]

    def _mlp(self, mlp: Mlp, inputs: Tensor) -> Tensor:
        gate, up = self._linear(mlp.gate_up, inputs)
        silu = mlp.activation == "silu"
        gate = functional.silu(gate) if silu else functional.gelu(gate, approximate="tanh")
        return self._linear(mlp.down, gate * up)[0]

    def _linear(self, linear: Linear, inputs: Tensor) -> list[Tensor]:
        """One result for each of its matrices."""
        return [
            functional.linear(
                inputs, self._weights[weight.name], self._weights[bias.name] if bias else None
            )
            for weight, bias in zip_longest(linear.weights, linear.biases)
        ]

    def _norm(self, states: Tensor, norm: Norm | None) -> Tensor:
        if norm is None:
            return states
        weight = self._weights[norm.weight.name]
        normed = functional.rms_norm(states.float(), weight.shape, None, norm.epsilon)
        return normed.to(weight.dtype) * weight
