"""Trains Medusa heads, and saves them in vLLM's layout.

A head's output matrix is the target's rows for the draft vocabulary times a square matrix, so
that a little text is enough to learn it.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import Parameter, ParameterList, functional

from draftline.training import learner
from draftline.training.examples import Example
from draftline.training.learner import Learner, Loss, SoftTargets, Teacher
from draftline.training.soap import Soap

_HEADS, _BLOCKS = 3, 3


class _Head(torch.nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        deviation = 1 / math.sqrt(4 * size)
        self.weights = ParameterList(torch.randn(size, size) * deviation for _ in range(_BLOCKS))
        self.biases = ParameterList(torch.zeros(size) for _ in range(_BLOCKS))
        self.mixer = Parameter(torch.eye(size) / 10)

    def unscaled(self, sizes: Tensor) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
        typical = sizes.median()
        both = zip(self.weights, self.biases, strict=True)
        blocks = [(weight * (typical / sizes), bias * typical) for weight, bias in both]
        return blocks, typical * self.mixer / sizes


class MedusaLearner(Learner):
    sizes: Tensor

    def __init__(self, teacher: Teacher, vocabulary: Tensor, sample: Sequence[Example]) -> None:
        super().__init__()
        self._vocab_size, self._vocabulary = len(teacher.embedding), vocabulary
        self._output = teacher.output[vocabulary].float()
        self.register_buffer("sizes", learner.typical_sizes(sample)[-1])
        self._heads = [_Head(len(self.sizes)) for _ in range(_HEADS)]
        self.heads = torch.nn.ModuleList(self._heads)

    def forward(self, batch: Sequence[Example]) -> Loss:
        final = torch.cat([example.states[-1, example.answer - 1 :] for example in batch])
        actual = torch.cat([example.tokens[example.answer :] for example in batch])
        left = torch.cat(
            [torch.arange(len(example.tokens) - example.answer).flip(0) for example in batch]
        )
        targets, losses = SoftTargets(final, self._output, self._vocabulary, self.training), []
        for index, head in enumerate(self._heads):
            kept = left > index
            if self.training:  # later heads are right less often, and get less of the time
                kept &= torch.rand(len(kept)) < 0.4**index
            at = kept.nonzero()[:, 0].to(final.device)
            states, (blocks, mixer) = final[at], head.unscaled(self.sizes)
            for weight, bias in blocks:
                states = states + functional.silu(functional.linear(states, weight, bias))
            guessed = at + index + 1
            losses.append(targets.loss(states @ mixer.T, guessed, actual[guessed]))
        return learner.by_position(losses)

    def optimiser(self) -> torch.optim.Optimizer:
        return Soap(self.parameters(), lr=2e-3 * min(1, math.sqrt(768 / len(self.sizes))))

    def save(self, folder: Path) -> None:
        tensors = {"token_map": self._vocabulary}
        for index, head in enumerate(self._heads):
            blocks, mixer = head.unscaled(self.sizes)
            tensors[f"lm_heads.{index}.weight"] = self._output @ mixer
            for depth, (weight, bias) in enumerate(blocks):
                name = f"blocks.{index}.layers.{depth}"
                tensors |= {f"{name}.weight": weight, f"{name}.bias": bias}
        config = {
            "architectures": ["MedusaModel"],
            "model_type": "medusa",
            "hidden_size": len(self.sizes),
            "vocab_size": self._vocab_size,
            "truncated_vocab_size": len(self._vocabulary),
            "num_heads": _HEADS,
            "num_hidden_layers": _BLOCKS,
            "medusa_fc_bias": True,
        }
        learner.save_head(folder, config, tensors)
