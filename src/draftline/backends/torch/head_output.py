"""A head's output matrix on PyTorch, of which it may score only a part."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from draftline.backends.model import BAND, MASKED_LOGIT
from draftline.backends.torch.transfer import to_device


class HeadOutput:
    def __init__(
        self,
        matrix: Tensor,
        token_ids: NDArray[np.int64] | None,
        vocab_size: int,
        scale: float = 1,
        cap: float = 0,
    ) -> None:
        """`token_ids` are those of its rows, if row i is not token i."""
        self.matrix, self._size, self._scale, self._cap = matrix, vocab_size, scale, cap
        self._token_ids = None if token_ids is None else to_device(token_ids, matrix.device)

    def logits(self, states: Tensor, bands: NDArray[np.int32] | None) -> Tensor:
        if bands is None:
            logits = self._finished(functional.linear(states, self.matrix))
            return logits if self._token_ids is None else self._spread(logits, self._token_ids)
        bands = np.sort(bands)
        rows = (bands[:, None].astype(np.int64) * BAND + np.arange(BAND)).ravel()
        rows = rows[rows < len(self.matrix)]
        leading = int((rows == np.arange(len(rows))).sum())  # which need no copy
        indices = to_device(rows, states.device)
        parts = self.matrix[:leading], self.matrix[indices[leading:]]
        logits = torch.cat([functional.linear(states, part) for part in parts], -1)
        return self._spread(self._finished(logits), self._tokens_of(indices))

    def logits_of_clusters(self, states: Tensor, scores: Tensor, top_k: int) -> Tensor:
        """`scores` has one for each equal run of rows."""
        rows = torch.arange(len(self.matrix), device=states.device).view(scores.shape[-1], -1)
        rows = rows[scores.topk(top_k).indices].flatten(1)
        logits = torch.einsum("nd,nrd->nr", states, self.matrix[rows])
        return self._spread(self._finished(logits), self._tokens_of(rows))

    def _tokens_of(self, rows: Tensor) -> Tensor:
        return rows if self._token_ids is None else self._token_ids[rows]

    def _finished(self, logits: Tensor) -> Tensor:
        logits = logits.float() * self._scale
        return self._cap * (logits / self._cap).tanh() if self._cap else logits

    def _spread(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        full = logits.new_full((len(logits), self._size), MASKED_LOGIT)
        return full.scatter_(1, token_ids.expand_as(logits), logits)
