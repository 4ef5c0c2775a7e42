"""Trains Medusa heads, and saves them in vLLM's layout.

A head's output matrix is the target's rows for the draft vocabulary times a square matrix, so that
a little text is enough to learn it. In a narrow head that matrix and the blocks' are of low rank,
and are multiplied out when it is saved.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import Parameter, ParameterList, functional

from draftline.training import learner
from draftline.training.examples import Example
from draftline.training.learner import Learner, Loss, SoftTargets, Teacher
from draftline.training.soap import Soap
from draftline.training.subspace import logit_factors, principal_directions, projected

_HEADS, _BLOCKS, _NARROW_BLOCKS = 3, 3, 2
_RATE = 1.5e-3


class _Head(torch.nn.Module):
    def __init__(self, mixer: Tensor, blocks: int) -> None:
        super().__init__()
        width, size = mixer.shape
        deviation = 1 / math.sqrt(4 * size)
        self.weights = ParameterList(torch.randn(size, width) * deviation for _ in range(blocks))
        self.biases = ParameterList(torch.zeros(size) for _ in range(blocks))
        self.mixer = Parameter(mixer.clone())


class MedusaLearner(Learner):
    sizes: Tensor
    # These two are a narrow head's alone.
    state_directions: Tensor
    output_directions: Tensor

    def __init__(self, teacher: Teacher, vocabulary: Tensor, states: Tensor, width: int) -> None:
        """`states` are a sample of the target's."""
        super().__init__()
        self._teacher, self._vocabulary = teacher, vocabulary
        final = states[-1]
        self.register_buffer("sizes", learner.typical_sizes(final[None])[0])
        self._is_narrow, mixer = width < len(self.sizes), torch.eye(width)
        if self._is_narrow:
            self.register_buffer(
                "state_directions", principal_directions(final / self.sizes, width)[0]
            )
            for_rows, for_states = logit_factors(
                teacher.output[vocabulary].float().cpu(), final, width
            )
            self.register_buffer("output_directions", for_rows / self.sizes.median())
            mixer = for_states * self.sizes
        self._heads = [
            _Head(mixer / 10, _NARROW_BLOCKS if self._is_narrow else _BLOCKS) for _ in range(_HEADS)
        ]
        self.heads = torch.nn.ModuleList(self._heads)

    def forward(self, batch: Sequence[Example]) -> Loss:
        parts = [(example, example.first(self.training)) for example in batch]
        final = torch.cat([example.states[-1, first - 1 :] for example, first in parts])
        best = torch.cat([example.best_tokens[first - 1 :] for example, first in parts])
        shares = torch.cat([example.probabilities[first - 1 :] for example, first in parts])
        actual = torch.cat([example.tokens[first:] for example, first in parts])
        left = torch.cat(
            [torch.arange(len(example.tokens) - first).flip(0) for example, first in parts]
        )
        targets, losses = SoftTargets(best, shares, self._vocabulary, self.training), []
        typical = self.sizes.median()
        for index, head in enumerate(self._heads):
            kept = left > index
            if self.training:  # later heads are right less often, and get less of the time
                kept &= torch.rand(len(kept)) < 0.4**index
            at = kept.nonzero()[:, 0].to(final.device)
            states = final[at]
            for weight, bias in zip(head.weights, head.biases, strict=True):
                inputs = states * (typical / self.sizes)
                inputs = inputs @ self.state_directions.T if self._is_narrow else inputs
                states = states + functional.silu(functional.linear(inputs, weight, bias * typical))
            guessed, mixed = at + index + 1, states * (typical / self.sizes) @ head.mixer.T
            losses.append(targets.loss(mixed, self._output, guessed, actual[guessed]))
        return learner.by_position(losses)

    def optimiser(self) -> torch.optim.Optimizer:
        return Soap(self.parameters(), lr=_RATE * min(1, math.sqrt(768 / len(self.sizes))))

    @cached_property
    def _output(self) -> Tensor:
        rows = self._teacher.output[self._vocabulary].float()
        return projected(rows - rows.mean(0), self.output_directions) if self._is_narrow else rows

    def save(self, folder: Path) -> None:
        tensors, typical = {"token_map": self._vocabulary}, self.sizes.median()
        for index, head in enumerate(self._heads):
            tensors[f"lm_heads.{index}.weight"] = self._output @ head.mixer * (typical / self.sizes)
            for depth, (weight, bias) in enumerate(zip(head.weights, head.biases, strict=True)):
                name = f"blocks.{index}.layers.{depth}"
                whole = weight @ self.state_directions if self._is_narrow else weight
                tensors[f"{name}.weight"] = whole * (typical / self.sizes)
                tensors[f"{name}.bias"] = bias * typical
        config = {
            "architectures": ["MedusaModel"],
            "model_type": "medusa",
            "hidden_size": len(self.sizes),
            "vocab_size": len(self._teacher.embedding),
            "truncated_vocab_size": len(self._vocabulary),
            "num_heads": _HEADS,
            "num_hidden_layers": len(self._heads[0].weights),
            "medusa_fc_bias": True,
        }
        learner.save_head(folder, config, tensors)
