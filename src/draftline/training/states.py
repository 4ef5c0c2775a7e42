"""The target's hidden states for each training text, kept on disk up to a bound.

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

from draftline.backends.model import Model, Rows
from draftline.drafters.protocol import DraftContext, Pick
from draftline.errors import DraftlineError
from draftline.storage import replacing

FORMAT_VERSION = 1


class States:
    """For a text, [layers, tokens but the last, hidden size] in bf16."""

    def __init__(self, folder: Path, layers: Sequence[int], most_bytes: int, writers: int) -> None:
        self.folder, self.layers = folder / f"v{FORMAT_VERSION}", tuple(layers)
        self.folder.mkdir(parents=True, exist_ok=True)
        used = sum(it.stat().st_size for it in self.folder.glob("*.safetensors"))
        self._room = min(most_bytes - used, shutil.disk_usage(self.folder).free // 2) // writers

    def of(self, tokens: Sequence[int], target: Model) -> torch.Tensor:
        with suppress(OSError, SafetensorError):
            return load_file(self._path(tokens))["states"]
        cache, step, parts = target.new_cache(), target.info.prompt_rows, []
        for first in range(0, len(tokens) - 1, step):
            chunk = tokens[first : min(first + step, len(tokens) - 1)]
            parts.append(target.forward([Rows.chain(cache, chunk)], self.layers)[0].hidden)
            cache.keep(range(len(chunk)))
        return self.put(tokens, np.concatenate(parts, axis=1))

    def put(self, tokens: Sequence[int], given: np.ndarray) -> torch.Tensor:
        states = torch.from_numpy(given).bfloat16()
        if states.nbytes <= self._room:
            self._room -= states.nbytes
            try:
                with replacing(self._path(tokens)) as partial:
                    save_file({"states": states}, partial)
            except DraftlineError:  # they can be worked out again
                self._room = 0
        return states

    def _path(self, tokens: Sequence[int]) -> Path:
        key = hashlib.sha256(np.array([*self.layers, -1, *tokens], np.int32).data).hexdigest()[:24]
        return self.folder / f"{key}.safetensors"


class Recorder:
    """A drafter that guesses nothing, and saves the states of each answer."""

    def __init__(self, states: States) -> None:
        self.states, self.hidden_layers = states, states.layers

    def start(self, context: DraftContext) -> "_Recording":
        return _Recording(self.states, context)


class _Recording:
    def __init__(self, states: States, context: DraftContext) -> None:
        self._states, self._context, self._tokens = states, context, list(context.prompt)

    def propose(self, paths: Sequence[object]) -> list[list[Pick]]:
        return [[] for _ in paths]

    def commit(self, tokens: Sequence[int]) -> None:
        self._tokens += tokens

    def close(self) -> None:
        rows = np.stack([self._context.hidden_states(layer) for layer in self._states.layers])
        if rows.shape[1] == len(self._tokens) - 1:
            self._states.put(self._tokens, rows)
