"""What the training loop needs from each kind of drafter, and the loss that they share."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

from draftline.backends.selection import Target
from draftline.checkpoint.config import Config
from draftline.models.heads.registry import FORMAT_VERSION
from draftline.storage import replacing, write_text
from draftline.training.examples import Example

_TEMPERATURE = 0.7  # of the soft targets. Requests are mostly greedy, or cooler than 1.

DECAY = 0.8
"""Each further draft position counts this much less."""


@dataclass(frozen=True)
class Teacher:
    """The target, as far as a learner needs it."""

    name: str
    config: Config
    layers: int
    context_length: int
    embedding: Tensor
    output: Tensor

    @classmethod
    def of(cls, target: Target, device: torch.device) -> "Teacher":
        checkpoint, info = target.checkpoint, target.model.info
        embedding, output = (
            torch.as_tensor(table)[: info.vocab_size].to(device)
            for table in target.backend.tables(target.model)
        )
        return cls(
            checkpoint.name, checkpoint.config, info.layers, info.context_length, embedding, output
        )


class Loss(NamedTuple):
    loss: Tensor
    hits: Tensor  # [right, tried]


class Learner(torch.nn.Module, ABC):
    @abstractmethod
    def forward(self, batch: Sequence[Example]) -> Loss:
        """`hits` has a row for each draft position, given that the ones before it were right."""

    @abstractmethod
    def optimiser(self) -> torch.optim.Optimizer: ...

    @abstractmethod
    def save(self, folder: Path) -> None:
        """config.json comes last, so a folder that has one is whole."""


class SoftTargets:
    """The target's distributions at some positions, over the draft vocabulary.

    Most of a step would go into a head's logits. So in training they are taken only for the tokens
    that the target gives most weight at these positions, and for a sample that stands for the rest.
    """

    def __init__(self, final: Tensor, output: Tensor, vocabulary: Tensor, sampled: bool) -> None:
        """`output` is the target's output matrix for `vocabulary`."""
        logits = functional.linear(final / _TEMPERATURE, output).float()
        self._probabilities, self._shift = logits.softmax(-1), logits.new_zeros(len(output))
        self._output, self._vocabulary = output, vocabulary
        likely, drawn = len(output) // 6, len(output) // 12
        if sampled and drawn >= 128:
            order = self._probabilities.sum(0).argsort(descending=True)
            rest = order[likely:][torch.randperm(len(order) - likely)[:drawn]]
            kept = torch.cat([order[:likely], rest])
            self._probabilities = functional.normalize(self._probabilities[:, kept], 1)
            self._output, self._vocabulary = output[kept], vocabulary[kept]
            self._shift = self._shift[kept]
            self._shift[likely:] = math.log((len(order) - likely) / drawn)

    def loss(self, states: Tensor, indices: Tensor, actual: Tensor) -> Loss:
        """`states` are what a head gives its output matrix."""
        logits = functional.linear(states, self._output, self._shift)
        return self.loss_of_logits(logits, indices, actual)

    def loss_of_logits(self, logits: Tensor, indices: Tensor, actual: Tensor) -> Loss:
        loss = functional.cross_entropy(
            logits.float(), self._probabilities[indices], reduction="sum"
        )
        right = self._vocabulary[logits.argmax(-1)] == actual
        hits = torch.stack([right.sum(), actual.new_tensor(len(actual))])
        return Loss(loss / max(len(logits), 1), hits)


def by_position(losses: Sequence[Loss]) -> Loss:
    weights = losses[0].loss.new_tensor([DECAY**position for position in range(len(losses))])
    loss = torch.stack([result.loss for result in losses]) @ weights / weights.sum()
    return Loss(loss, torch.stack([result.hits for result in losses]))


def typical_sizes(sample: Sequence[Example]) -> Tensor:
    """[layers, hidden size]: the root mean square of each of the target's channels. They differ by
    orders of magnitude, so heads are trained on scaled states, and saved with the scales inside."""
    sizes = (
        torch.cat([example.states[:, example.answer - 1 :] for example in sample], 1)
        .square()
        .mean(1)
        .sqrt()
    )
    return sizes.maximum(sizes.median(1, keepdim=True).values / 4 + 1e-8)


def save_head(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    stored = {
        name: (tensor.bfloat16() if tensor.is_floating_point() else tensor)
        .detach()
        .cpu()
        .contiguous()
        for name, tensor in tensors.items()
    }
    with replacing(folder / "model.safetensors") as partial:
        save_file(stored, partial, {"format": "pt"})
    marked = {**config, "dtype": "bfloat16", "draftline_format_version": FORMAT_VERSION}
    write_text(folder / "config.json", json.dumps(marked, indent=2) + "\n")
