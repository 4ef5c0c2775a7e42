"""Training texts, and the order in which they are taken."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from numpy.typing import NDArray

_BATCH_TOKENS = 1024
_LONGEST = 2048  # tokens; of a longer text only the end is used


@dataclass(frozen=True)
class Text:
    tokens: NDArray[np.int32]
    answer: int
    """Where the answer starts."""


@dataclass(frozen=True)
class Example:
    tokens: torch.Tensor
    answer: int
    states: torch.Tensor  # [the target's layers, the final one last; tokens but the last; size]

    @classmethod
    def of(cls, text: Text, states: torch.Tensor, device: torch.device) -> "Example":
        cut = max(len(text.tokens) - _LONGEST, 0)
        tokens = torch.from_numpy(text.tokens[cut:]).to(device, torch.long)
        return cls(tokens, max(text.answer - cut, 1), states[:, cut:].to(device, torch.float))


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


def common_tokens(texts: Sequence[Text]) -> NDArray[np.int64]:
    """A draft vocabulary. Most of a head's time goes into its output matrix, and it would seldom
    guess a rarer token anyway."""
    share, most = 0.985, 32_000
    counts = np.bincount(np.concatenate([text.tokens[text.answer :] for text in texts]))
    order = np.argsort(-counts, kind="stable")
    size = int(np.searchsorted(counts[order].cumsum(), share * counts.sum())) + 1
    return np.sort(order[: min(-(-size // 64) * 64, most)])
