"""Trains an EAGLE-3 head, unrolled on its own outputs, and saves it in the `speculators` layout.

Its embedding is the target's, and its output matrix the target's rows for the draft vocabulary.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from draftline.backends.torch.eagle import EagleNetwork
from draftline.checkpoint.config import Config
from draftline.models.heads.eagle import eagle3_spec, usual_layers
from draftline.training import learner
from draftline.training.examples import Example
from draftline.training.learner import Learner, Loss, SoftTargets, Teacher
from draftline.training.soap import Soap

_STEPS = 3
# A training checkpoint stores weights by position, so this order is part of its format.
_CHECKPOINT_ORDER = (
    "fc.weight",
    "norm.weight",
    *(
        f"layers.0.{name}.weight"
        for name in ("post_attention_layernorm", "input_layernorm", "hidden_norm")
    ),
    *(f"layers.0.self_attn.{name}_proj.weight" for name in "qkvo"),
    *(f"layers.0.mlp.{name}_proj.weight" for name in ("gate", "up", "down")),
)


class _Packed(NamedTuple):
    """Several texts as one sequence. Each sees those before it, at a random distance, which
    teaches the head to bear contexts that are longer than any text."""

    features: Tensor
    tokens: Tensor
    positions: Tensor
    final: Tensor  # the target's state after the token
    actual: Tensor  # the token after that
    left: Tensor  # tokens after it in its text
    answering: Tensor


class _Unrolled:
    """Attention for chains that each start from one token of the first step. A chain sees that
    step's tokens up to its start, and then itself."""

    def __init__(self) -> None:
        self._first: tuple[Tensor, Tensor] | None = None
        self._own: list[tuple[Tensor, Tensor]] = []
        self.starts = torch.empty(0)

    def narrow(self, kept: Tensor) -> None:
        self.starts = self.starts[kept]
        self._own = [(keys[:, :, kept], values[:, :, kept]) for keys, values in self._own]

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if self._first is None:
            self._first = keys[0], values[0]
            return functional.scaled_dot_product_attention(
                queries, keys, values, is_causal=True, enable_gqa=True
            )
        self._own.append((keys[0, :, None], values[0, :, None]))
        (first_keys, first_values), length = self._first, self._first[0].shape[1]
        grouped = queries[0].unflatten(0, (len(first_keys), -1)) / math.sqrt(queries.shape[-1])
        later = torch.arange(length, device=queries.device) > self.starts[:, None]
        scores = torch.einsum("hgnd,hld->hgnl", grouped, first_keys).masked_fill_(later, -math.inf)
        own = [(grouped * key).sum(-1, keepdim=True) for key, _ in self._own]
        weights, *rest = (
            torch.cat([scores, *own], -1).softmax(-1).split([length] + [1] * len(own), -1)
        )
        attended = torch.einsum("hgnl,hld->hgnd", weights, first_values)
        for weight, (_, value) in zip(rest, self._own, strict=True):
            attended = attended + weight * value
        return attended.flatten(0, 1)[None]


class EagleLearner(Learner):
    sizes: Tensor

    def __init__(self, teacher: Teacher, vocabulary: Tensor, sample: Sequence[Example]) -> None:
        super().__init__()
        self._config = _config(teacher, len(vocabulary))
        self._spec = eagle3_spec(Config(teacher.name, self._config), teacher.layers)
        self._embedding, self._vocabulary = teacher.embedding, vocabulary
        self._output = teacher.output[vocabulary].float()
        self.register_buffer("sizes", learner.typical_sizes(sample))
        own = {weight.name: weight.shape for weight in self._spec.own_weights()}
        shapes = {name: own[name] for name in sorted(own, key=_CHECKPOINT_ORDER.index)}
        self.weights = torch.nn.ParameterList(
            torch.randn(shape) / math.sqrt(4 * shape[1])
            if len(shape) == 2
            else torch.full(shape, 0.5 if name == "norm.weight" else 1.0)
            for name, shape in shapes.items()
        )

    def forward(self, batch: Sequence[Example]) -> Loss:
        network = EagleNetwork(self._spec, self._unscaled())
        halves = [
            self._unroll(network, self._join(half)) for half in (batch[::2], batch[1::2]) if half
        ]
        loss = torch.stack([half.loss for half in halves]).mean()
        return Loss(loss, torch.stack([half.hits for half in halves]).sum(0))

    def optimiser(self) -> torch.optim.Optimizer:
        return Soap(self.parameters(), lr=2.5e-3 * min(1, math.sqrt(768 / self.sizes.shape[1])))

    def save(self, folder: Path) -> None:
        offsets = self._vocabulary - torch.arange(len(self._vocabulary), device=self.sizes.device)
        members = torch.zeros(len(self._embedding), dtype=torch.bool)
        members[self._vocabulary.cpu()] = True
        tables = {"lm_head.weight": self._output, "d2t": offsets, "t2d": members}
        learner.save_head(folder, self._config, self._unscaled() | tables)

    def _unscaled(self) -> dict[str, Tensor]:
        weights = dict(zip(_CHECKPOINT_ORDER, self.weights, strict=True))
        weights["fc.weight"] = weights["fc.weight"] / self.sizes[:-1].flatten()
        weights["norm.weight"] = weights["norm.weight"] * self.sizes[-1]
        return weights

    def _join(self, examples: Sequence[Example]) -> _Packed:
        parts, start = [], 0
        for example in examples:
            index = torch.arange(len(example.tokens) - 2, device=example.tokens.device)
            features = example.states[:-1, :-1].transpose(0, 1).flatten(1)
            tokens, final, actual = example.tokens[1:-1], example.states[-1, 1:], example.tokens[2:]
            answering = index + 1 >= example.answer
            parts.append(
                _Packed(features, tokens, start + index, final, actual, index.flip(0), answering)
            )
            start += len(index) + (int(torch.randint(1024, ())) if self.training else 0)
        return _Packed(*(torch.cat(column) for column in zip(*parts, strict=True)))

    def _unroll(self, network: EagleNetwork, packed: _Packed) -> Loss:
        embeddings, attend = self._embedding[packed.tokens].float(), _Unrolled()
        states = network.fuse(packed.features)[None]
        states, normed = network.step(embeddings[None], states, packed.positions[None], attend)
        attend.starts = at = packed.answering.nonzero()[:, 0]
        states, normed = states[:, at], normed[:, at]
        targets = SoftTargets(packed.final[at], self._output, self._vocabulary, self.training)
        place, losses = packed.answering.cumsum(0) - 1, []
        for step in range(_STEPS):
            if step:
                kept = packed.left[attend.starts] >= step
                if self.training:  # chains are independent, so later steps can do with fewer
                    kept &= torch.rand(len(kept), device=kept.device) < 0.45
                attend.narrow(kept)
                at = attend.starts + step
                inputs = embeddings[None, at], states[:, kept], packed.positions[None, at]
                states, normed = network.step(*inputs, attend)
            losses.append(targets.loss(normed[0], place[at], packed.actual[at]))
        return learner.by_position(losses)


def _config(teacher: Teacher, draft_vocab_size: int) -> dict[str, Any]:
    size, hidden = teacher.embedding.shape
    head_dim = 128 if hidden >= 2048 else 64 if hidden >= 256 else 16
    heads = max(hidden // head_dim, 1)
    heads = next(
        count for count in range(heads, 0, -1) if hidden % count == 0
    )  # as LlamaConfig demands
    layer = {
        "model_type": "llama",
        "vocab_size": size,
        "hidden_size": hidden,
        "intermediate_size": -(-hidden // 24) * 64,
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // next(group for group in (4, 3, 2, 1) if heads % group == 0),
        "head_dim": head_dim,
        "hidden_act": "silu",
        "max_position_embeddings": teacher.context_length,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
    }
    proposal = {"proposal_type": "greedy", "speculative_tokens": _STEPS}
    return {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_version": "0.9.0",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal | {"verifier_accept_k": 1, "accept_tolerance": 0.0}],
            "verifier": {
                "name_or_path": teacher.name,
                "architectures": teacher.config.get("architectures") or [],
            },
        },
        "transformer_layer_config": layer,
        "draft_vocab_size": draft_vocab_size,
        "target_hidden_size": hidden,
        "eagle_aux_hidden_state_layer_ids": list(usual_layers(teacher.layers)),
        "norm_before_residual": True,
    }
