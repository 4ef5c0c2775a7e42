"""Training texts, and the order in which they are taken."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from numpy.typing import NDArray

_BATCH_TOKENS = 1024
_VOCABULARY_MARGIN, _MAX_VOCABULARY = 1.5, 32_000
_TEMPERATURE = 0.7  # of the soft targets. Requests are mostly greedy, or cooler than 1.
_LONGEST = 2048  # tokens; of a longer text only the end is used


@dataclass(frozen=True)
class Text:
    tokens: NDArray[np.int32]
    answer: int
    """Where the answer starts."""
    start: int
    """Where it parts from the opening that all texts share, such as a system message."""


@dataclass(frozen=True)
class Example:
    tokens: torch.Tensor
    answer: int
    start: int
    states: torch.Tensor  # [the target's layers, the final one last; tokens but the last; size]
    best_tokens: torch.Tensor  # [tokens but the last, the target's best for the next]
    probabilities: torch.Tensor  # of those

    @classmethod
    def of(
        cls, text: Text, recorded: Mapping[str, torch.Tensor], device: torch.device
    ) -> "Example":
        cut = max(len(text.tokens) - _LONGEST, 0)
        return cls(
            torch.from_numpy(text.tokens[cut:]).to(device, torch.long),
            max(text.answer - cut, 1),
            max(text.start - cut, 1),
            recorded["states"][:, cut:].to(device, torch.float),
            recorded["best_tokens"][cut:].to(device, torch.long),
            (recorded["best_logits"][cut:].to(device, torch.float) / _TEMPERATURE).softmax(-1),
        )

    def first(self, training: bool) -> int:
        """The first token that a drafter is to predict. It learns from prompts too, whose logits
        the target also gives, but it is judged on answers."""
        return self.start if training else self.answer


def batches(texts: Sequence[Text]) -> Iterator[tuple[float, list[Text]]]:
    """Without end, each with the epochs that came before it. The order is always the same."""
    size = min(_BATCH_TOKENS, sum(len(text.tokens) for text in texts) // 8)
    for epoch in count():
        batch: list[Text] = []
        for done, index in enumerate(np.random.default_rng(epoch).permutation(len(texts)), 1):
            batch.append(texts[index])
            if sum(len(text.tokens) for text in batch) >= size:
                yield epoch + (done - len(batch)) / len(texts), batch
                batch = []


def common_tokens(texts: Sequence[Text], vocab_size: int) -> NDArray[np.int64]:
    """A draft vocabulary: the tokens of the texts, and then the first ones, since a tokenizer
    numbers its merges by frequency. A head would seldom guess a rarer token."""
    counts = np.bincount(np.concatenate([text.tokens for text in texts]), minlength=vocab_size)
    size = min(-(-_VOCABULARY_MARGIN * np.count_nonzero(counts) // 64) * 64, _MAX_VOCABULARY)
    return np.sort(np.argsort(-counts, kind="stable")[: int(size)])
