"""Trains an EAGLE-3 head, unrolled on its own outputs, and saves it in the `speculators` layout.

At the target's width its tables are the target's. A narrower head has projections of them, and
reads only the principal directions of the target's states.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from draftline.backends.torch.head_network import HeadNetwork
from draftline.checkpoint.config import Config
from draftline.models.heads.eagle import eagle3_spec, usual_layers
from draftline.models.heads.spec import attention_of
from draftline.training import learner
from draftline.training.examples import Example
from draftline.training.learner import Learner, Loss, SoftTargets, Teacher
from draftline.training.soap import Soap
from draftline.training.subspace import logit_factors, principal_directions, projected

_STEPS = 3
_RATE = 2e-3
# For a narrow head:
_DIRECTIONS = 2  # of each of the target's states, as a multiple of the head's width
_DROPOUT = 0.1  # of those
_SELF_ATTENDING = 0.75  # of its attention heads, at the start
_REGRESSION = 2  # the weight of its squared error in the target's final state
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
    final: Tensor  # the target's state that gives the token that is predicted
    best_tokens: Tensor
    probabilities: Tensor
    actual: Tensor
    left: Tensor  # tokens after it in its text
    counted: Tensor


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

    def __call__(self, layer: int, queries: Tensor, new: list[Tensor]) -> Tensor:
        keys, values = new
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
    # These four are a narrow head's alone.
    feature_directions: Tensor  # [layers, directions, the target's size]
    embedding_directions: Tensor
    output_directions: Tensor
    final_directions: Tensor

    steps, token_offset = _STEPS, 1
    """Position i joins the target's state there with token i + this, and predicts the next."""

    def __init__(self, teacher: Teacher, vocabulary: Tensor, states: Tensor, width: int) -> None:
        """`states` are a sample of the target's."""
        super().__init__()
        self._teacher, self._vocabulary = teacher, vocabulary
        self._config = self.config_for(teacher, width, len(vocabulary))
        layers = self.layers_of(teacher)
        self._spec = eagle3_spec(Config(teacher.name, self._config), layers)
        self._layers = len(layers)
        self.register_buffer("sizes", learner.typical_sizes(states))
        shapes = {weight.name: weight.shape for weight in self._spec.own_weights()}
        self._is_narrow = width < teacher.embedding.shape[1]
        if self._is_narrow:
            self._project(states, width)
            shapes["fc.weight"] = width, self.feature_directions.shape[:2].numel()
        self.weights = torch.nn.ParameterList(
            torch.randn(shapes[name]) / math.sqrt(4 * shapes[name][1])
            if len(shapes[name]) == 2
            else torch.full(shapes[name], 0.5 if name == "norm.weight" else 1.0)
            for name in _CHECKPOINT_ORDER
        )
        if self._is_narrow and self.token_offset:
            self._attend_to_own_token()

    @staticmethod
    def layers_of(teacher: Teacher) -> tuple[int, ...]:
        return usual_layers(teacher.layers)

    def config_for(self, teacher: Teacher, width: int, draft_vocab_size: int) -> dict[str, Any]:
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
            "eagle_aux_hidden_state_layer_ids": list(self.layers_of(teacher)),
        } | layer_config(teacher, width, draft_vocab_size)

    def forward(self, batch: Sequence[Example]) -> Loss:
        network = HeadNetwork(self._spec, self._named_weights())
        halves = [
            self._unroll(network, self._join(half)) for half in (batch[::2], batch[1::2]) if half
        ]
        loss = torch.stack([half.loss for half in halves]).mean()
        return Loss(loss, torch.stack([half.hits for half in halves]).sum(0))

    def optimiser(self) -> torch.optim.Optimizer:
        width = self._spec.decoder.hidden_size
        return Soap(self.parameters(), lr=_RATE * min(1, math.sqrt(768 / width)))

    def save(self, folder: Path) -> None:
        offsets = self._vocabulary - torch.arange(len(self._vocabulary), device=self.sizes.device)
        members = torch.zeros(len(self._embedding), dtype=torch.bool)
        members[self._vocabulary.cpu()] = True
        tensors = self._named_weights() | {
            "lm_head.weight": self._output,
            "d2t": offsets,
            "t2d": members,
        }
        if self._is_narrow:
            by_layer = tensors["fc.weight"].unflatten(1, (self._layers, -1))
            tensors["fc.weight"] = torch.einsum(
                "old,ldi->oli", by_layer, self.feature_directions
            ).flatten(1)
            tensors["embed_tokens.weight"] = self._embedding
        learner.save_head(folder, self._config, tensors)

    @torch.no_grad()
    def _attend_to_own_token(self) -> None:
        """The newest token reaches the layer only through attention, which is slow to learn that.
        So most heads start with equal queries and keys, and with its embedding for their values."""
        weights = dict(zip(_CHECKPOINT_ORDER, self.weights, strict=True))
        query, key, value = (weights[f"layers.0.self_attn.{name}_proj.weight"] for name in "qkv")
        attention = attention_of(self._spec.decoder.layers[0])
        rows = int(_SELF_ATTENDING * attention.heads) * attention.head_dim
        query[:rows] = key[:rows] = 2.2 * key[:rows]  # so that a token scores itself at about 10
        value[:rows] = torch.eye(rows, value.shape[1])

    def _project(self, states: Tensor, width: int) -> None:
        """They are buffers, so that a checkpoint and every process have the same ones."""
        features = []
        for own, sizes in zip(states[: self._layers], self.sizes, strict=False):
            directions, lengths = principal_directions(
                own / sizes, min(_DIRECTIONS * width, len(sizes))
            )
            features.append(directions / lengths[:, None] / sizes)
        self.register_buffer("feature_directions", torch.stack(features))
        embedding, output = (
            table[self._vocabulary].float().cpu()
            for table in (self._teacher.embedding, self._teacher.output)
        )
        directions, lengths = principal_directions(functional.normalize(embedding), width)
        self.register_buffer("embedding_directions", directions / lengths[:, None])
        for_rows, for_states = logit_factors(output, states[-1], width)
        self.register_buffer("output_directions", for_rows)
        self.register_buffer("final_directions", for_states)

    @cached_property
    def _embedding(self) -> Tensor:
        table = self._teacher.embedding
        return projected(table, self.embedding_directions) if self._is_narrow else table

    @cached_property
    def _output(self) -> Tensor:
        rows = self._teacher.output[self._vocabulary].float()
        return projected(rows - rows.mean(0), self.output_directions) if self._is_narrow else rows

    def _named_weights(self) -> dict[str, Tensor]:
        weights = dict(zip(_CHECKPOINT_ORDER, self.weights, strict=True))
        if not self._is_narrow:
            weights["fc.weight"] = weights["fc.weight"] / self.sizes[: self._layers].flatten()
            weights["norm.weight"] = weights["norm.weight"] * self.sizes[-1]
        return weights

    def _join(self, examples: Sequence[Example]) -> _Packed:
        parts, start, offset = [], 0, self.token_offset
        for example in examples:
            index = torch.arange(len(example.tokens) - 1 - offset, device=example.tokens.device)
            features = example.states[: self._layers, : len(index)]
            final = example.states[-1, offset:]
            if self._is_narrow:
                features = features @ self.feature_directions.mT
                final = final @ self.final_directions.T
            features = functional.dropout(features, _DROPOUT, self.training and self._is_narrow)
            parts.append(
                _Packed(
                    features.transpose(0, 1).flatten(1),
                    example.tokens[offset:-1],
                    start + index,
                    final,
                    example.best_tokens[offset:],
                    example.probabilities[offset:],
                    example.tokens[offset + 1 :],
                    index.flip(0),
                    index + 1 >= example.first(self.training),
                )
            )
            start += len(index) + (int(torch.randint(1024, ())) if self.training else 0)
        return _Packed(*(torch.cat(column) for column in zip(*parts, strict=True)))

    def _unroll(self, network: HeadNetwork, packed: _Packed) -> Loss:
        embeddings, attend = self._embedding[packed.tokens].float(), _Unrolled()
        states = network.fuse(packed.features)[None]
        states, normed = network.step(embeddings[None], states, packed.positions[None], attend)
        attend.starts = at = packed.counted.nonzero()[:, 0]
        states, normed = states[:, at], normed[:, at]
        targets = SoftTargets(
            packed.best_tokens[at], packed.probabilities[at], self._vocabulary, self.training
        )
        place, losses = packed.counted.cumsum(0) - 1, []
        for step in range(self.steps):
            if step:
                kept = packed.left[attend.starts] >= step
                if self.training:  # chains are independent, so later steps can do with fewer
                    kept &= torch.rand(len(kept), device=kept.device) < 0.45
                attend.narrow(kept)
                at = attend.starts + step
                inputs = embeddings[None, at], states[:, kept], packed.positions[None, at]
                states, normed = network.step(*inputs, attend)
            loss, hits = targets.loss(normed[0], self._output, place[at], packed.actual[at])
            if self._is_narrow and len(at):
                loss = loss + _REGRESSION * functional.mse_loss(
                    normed[0].float(), packed.final[at].float()
                )
            losses.append(Loss(loss, hits))
        return learner.by_position(losses)


def layer_config(teacher: Teacher, hidden: int, draft_vocab_size: int) -> dict[str, Any]:
    size, target_size = teacher.embedding.shape
    head_dim = 128 if hidden >= 2048 else 64 if hidden >= 256 else 16
    heads = max(hidden // head_dim, 1)
    heads = next(
        count for count in range(heads, 0, -1) if hidden % count == 0
    )  # as LlamaConfig demands
    groups = (4, 3, 2, 1) if hidden == target_size else (1,)
    layer = {
        "model_type": "llama",
        "vocab_size": size,
        "hidden_size": hidden,
        "intermediate_size": -(-hidden // 24) * 64,
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // next(group for group in groups if heads % group == 0),
        "head_dim": head_dim,
        "hidden_act": "silu",
        "max_position_embeddings": teacher.context_length,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
    }
    return {
        "transformer_layer_config": layer,
        "draft_vocab_size": draft_vocab_size,
        "target_hidden_size": target_size,
        "norm_before_residual": True,
    }
