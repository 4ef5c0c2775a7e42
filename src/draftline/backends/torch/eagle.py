"""An EAGLE head's arithmetic in PyTorch, for drafting and for training alike."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from draftline.backends.heads.eagle import EagleDesign

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""Given a layer and its new queries, keys and values, each [batch, heads, rows, dim]."""


class EagleNetwork:
    """It holds no weights of its own: `weights` go by the names in `EagleDesign.shapes`."""

    def __init__(self, design: EagleDesign, weights: Mapping[str, Tensor]) -> None:
        self.design, self._config, self._weights = design, design.decoder, weights

    def merge(self, features: Tensor) -> Tensor:
        """The first step's inputs, from the target's states joined end to end."""
        if not self.design.third:
            return features
        if self.design.fc_norm:
            parts = enumerate(features.chunk(len(self.design.target_layers), -1))
            features = torch.cat([self._norm(it, f"fc_norm.{at}") for at, it in parts], -1)
        return self._linear(self._norm(features, "input_norm"), "fc")

    def step(
        self, embeddings: Tensor, states: Tensor, positions: Tensor, attend: Attend
    ) -> tuple[Tensor, Tensor]:
        """The next step's inputs, and what the output matrix reads. All are [batch, rows, size]."""
        if not self.design.third:
            states = self._linear(torch.cat([embeddings, states], -1), "fc")
        for index in range(len(self._config.layers)):
            name = f"layers.{index}"
            if self.design.third and index == 0:
                normed = self._norm(states, f"{name}.hidden_norm")
                states = normed if self.design.norm_before_residual else states
                read = torch.cat([self._norm(embeddings, f"{name}.input_layernorm"), normed], -1)
            else:
                read = self._norm(states, f"{name}.input_layernorm")
            states = states + self._attention(index, read, positions, attend)
            read = self._norm(states, f"{name}.post_attention_layernorm")
            gate, up = (self._linear(read, f"{name}.mlp.{it}_proj") for it in ("gate", "up"))
            silu = self._config.activation.name == "silu"
            gate = functional.silu(gate) if silu else functional.gelu(gate, approximate="tanh")
            states = states + self._linear(gate * up, f"{name}.mlp.down_proj")
        normed = self._norm(states, "norm")
        return normed if self.design.norm_output else states, normed

    def _attention(self, index: int, read: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        name, rope = f"layers.{index}.self_attn", self._config.layers[index].rope
        assert rope
        angles = positions[:, None, :, None] * read.new_tensor(rope.frequencies, dtype=torch.float)
        cos, sin = angles.cos() * rope.scale, angles.sin() * rope.scale

        def heads(kind: str) -> Tensor:
            joined = self._linear(read, f"{name}.{kind}_proj")
            apart = joined.unflatten(-1, (-1, self._config.head_dim)).transpose(1, 2)
            return self._norm(apart, f"{name}.{kind}_norm")

        def turned(vectors: Tensor) -> Tensor:
            x, y = vectors.chunk(2, -1)
            return torch.cat([x * cos - y * sin, y * cos + x * sin], -1).to(vectors.dtype)

        attended = attend(index, turned(heads("q")), turned(heads("k")), heads("v"))
        return self._linear(attended.transpose(1, 2).flatten(2), f"{name}.o_proj")

    def _linear(self, rows: Tensor, name: str) -> Tensor:
        weights = self._weights
        return functional.linear(rows, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def _norm(self, rows: Tensor, name: str) -> Tensor:
        """A norm that the head lacks is left out."""
        if (weight := self._weights.get(f"{name}.weight")) is None:
            return rows
        normed = functional.rms_norm(rows.float(), weight.shape, None, self._config.norm_epsilon)
        return normed.to(weight.dtype) * weight
