"""What the training loop needs from each kind of drafter, and the loss that they share."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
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

_SAMPLE_TOKENS = 18_000
_SCORED, _DRAWN = 1024, 512  # tokens in a batch's softmax: the target's favourites, and a sample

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
    """With any scale that the target puts on its logits."""

    @classmethod
    def of(cls, target: Target, device: torch.device) -> "Teacher":
        checkpoint, info = target.checkpoint, target.model.info
        embedding, output = (
            torch.as_tensor(table)[: info.vocab_size].to(device)
            for table in target.backend.tables(target.model)
        )
        probe = torch.linspace(-0.01, 0.01, info.hidden_size)[None]  # too small for a cap to act
        logits = torch.as_tensor(target.backend.logits_of(target.model, probe.numpy()))[0].to(
            device
        )
        plain = (output @ probe[0].to(output)).float()
        if abs((scale := float(logits @ plain / (plain @ plain))) - 1) > 0.05:
            output = output * scale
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
    """The target's distributions at some positions, over a drafter's vocabulary.

    Most of a step would go into a head's logits. So in training they are taken only for the tokens
    that the target gives most weight at these positions, and for a sample that stands for the rest.
    """

    def __init__(
        self, tokens: Tensor, probabilities: Tensor, vocabulary: Tensor, sampled: bool
    ) -> None:
        """`tokens` are the target's best at each position. `vocabulary` is sorted."""
        rows = torch.searchsorted(vocabulary, tokens).clamp_(max=len(vocabulary) - 1)
        probabilities = probabilities * (vocabulary[rows] == tokens)
        self._rows: Tensor | slice = slice(None)
        self._shift = probabilities.new_zeros(len(vocabulary))
        if sampled and len(vocabulary) > 2 * (_SCORED + _DRAWN):
            order = self._shift.index_add(0, rows.flatten(), probabilities.flatten()).argsort(
                descending=True
            )
            rest = order[_SCORED:][torch.randperm(len(order) - _SCORED)[:_DRAWN]]
            self._rows = torch.cat([order[:_SCORED], rest])
            ranks = order.argsort()[rows]
            rows, probabilities = ranks.clamp(max=_SCORED), probabilities * (ranks < _SCORED)
            self._shift = self._shift[self._rows]
            self._shift[_SCORED:] = math.log((len(order) - _SCORED) / _DRAWN)
        self._columns, self._probabilities, self._vocabulary = (
            rows,
            probabilities,
            vocabulary[self._rows],
        )

    def loss(self, states: Tensor, output: Tensor, indices: Tensor, actual: Tensor) -> Loss:
        """`output` is a head's output matrix, and `states` are what the head gives it."""
        logits = functional.linear(states, output[self._rows], self._shift)
        return self.loss_of_logits(logits, indices, actual)

    def loss_of_logits(self, logits: Tensor, indices: Tensor, actual: Tensor) -> Loss:
        logprobs = logits.float().log_softmax(-1).gather(1, self._columns[indices])
        loss = -(logprobs * self._probabilities[indices]).sum()
        right = self._vocabulary[logits.argmax(-1)] == actual
        hits = torch.stack([right.sum(), actual.new_tensor(len(actual))])
        return Loss(loss / max(len(logits), 1), hits)


def by_position(losses: Sequence[Loss]) -> Loss:
    weights = losses[0].loss.new_tensor([DECAY**position for position in range(len(losses))])
    loss = torch.stack([result.loss for result in losses]) @ weights / weights.sum()
    return Loss(loss, torch.stack([result.hits for result in losses]))


def sampled_states(examples: Iterable[Example]) -> Tensor:
    """[layers, tokens, hidden size], along as many answers as it takes. A head takes the sizes and
    directions of the target's states from them, on the CPU, where there is room."""
    parts, rows = [], 0
    for example in examples:
        parts.append(example.states[:, example.answer - 1 :].to("cpu", copy=True))
        if (rows := rows + parts[-1].shape[1]) >= _SAMPLE_TOKENS:
            break
    return torch.cat(parts, 1)


def typical_sizes(states: Tensor) -> Tensor:
    """[layers, hidden size]: the root mean square of each of the target's channels. They differ by
    orders of magnitude, so heads are trained on scaled states, and saved with the scales inside."""
    sizes = states.square().mean(1).sqrt()
    return sizes.maximum(sizes.median(1, keepdim=True).values / 4 + 1e-8)


def save_head(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    stored = {
        name: (tensor.bfloat16() if tensor.is_floating_point() else tensor)
        .detach()
        .cpu()
        .contiguous()
        for name, tensor in tensors.items()
    }
    with replacing(folder / "model.safetensors", private=False) as partial:
        save_file(stored, partial, {"format": "pt"})
    marked = {**config, "dtype": "bfloat16", "draftline_format_version": FORMAT_VERSION}
    write_text(folder / "config.json", json.dumps(marked, indent=2) + "\n")
