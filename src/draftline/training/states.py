"""The target's hidden states and best logits for each training text, kept on disk up to a bound.

Working them out costs more than training on them does, so they are saved as the target answers.
"""

import hashlib
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from draftline.backends.model import prefill
from draftline.backends.selection import Target
from draftline.errors import DraftlineError
from draftline.spec_decode.base import SessionContext
from draftline.spec_decode.drafters.recorder import Recorder
from draftline.storage import replacing

FORMAT_VERSION = 1

_BEST, _ROWS_AT_ONCE = 16, 128

Recorded = dict[str, torch.Tensor]
"""For each token of a text but the last: `states`, [layers, tokens, hidden size] in bf16, and
`best_tokens` and `best_logits`, [tokens, the target's best]. Older files have only states."""


class States:
    def __init__(
        self, folder: Path, target: Target, layers: Sequence[int], max_bytes: int, writers: int
    ) -> None:
        """The last of `layers` is the final one."""
        self.folder, self._target, self.layers = (
            folder / f"v{FORMAT_VERSION}",
            target,
            tuple(layers),
        )
        self.folder.mkdir(parents=True, exist_ok=True)
        used = sum(path.stat().st_size for path in self.folder.glob("*.safetensors"))
        self._room = min(max_bytes - used, shutil.disk_usage(self.folder).free // 2) // writers
        self._best: dict[Path, Recorded] = {}  # for files that lack them

    def of(self, tokens: Sequence[int]) -> Recorded:
        path, model = self._path(tokens), self._target.model
        with suppress(OSError, SafetensorError):
            stored = load_file(path)
            if "best_tokens" not in stored and path not in self._best:
                self._best[path] = self._best_logits(stored["states"][-1].float().numpy())
            return self._best.get(path, {}) | stored
        return self.put(tokens, prefill(model.new_cache(), model, tokens[:-1], self.layers))

    def put(self, tokens: Sequence[int], states: np.ndarray) -> Recorded:
        recorded = {"states": torch.from_numpy(states).bfloat16()} | self._best_logits(states[-1])
        if (size := sum(tensor.nbytes for tensor in recorded.values())) <= self._room:
            self._room -= size
            try:
                with replacing(self._path(tokens)) as partial:
                    save_file(recorded, partial)
            except DraftlineError:  # they can be worked out again
                self._room = 0
        return recorded

    def recorder(self) -> Recorder:
        """Saves the states of each answer as it ends."""

        def save(tokens: list[int], context: SessionContext) -> None:
            self.put(tokens, np.stack([context.hidden_states(layer) for layer in self.layers]))

        return Recorder(self.layers, save)

    def _best_logits(self, final: np.ndarray) -> Recorded:
        """Prefill computes no logits, so all come from the final states and the output matrix."""
        backend, model = self._target.backend, self._target.model
        parts = (
            final[first : first + _ROWS_AT_ONCE] for first in range(0, len(final), _ROWS_AT_ONCE)
        )
        count = min(_BEST, model.info.vocab_size)
        best = [torch.as_tensor(backend.logits_of(model, part)).topk(count) for part in parts]
        logits = torch.cat([part.values for part in best]).cpu()
        tokens = torch.cat([part.indices for part in best]).cpu()
        return {"best_tokens": tokens.int(), "best_logits": (logits - logits[:, :1]).half()}

    def _path(self, tokens: Sequence[int]) -> Path:
        key = hashlib.sha256(np.array([*self.layers, -1, *tokens], np.int32).data).hexdigest()[:24]
        return self.folder / f"{key}.safetensors"
