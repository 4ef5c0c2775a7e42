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

from draftline.backends.model import Model, prefill
from draftline.errors import DraftlineError
from draftline.spec_decode.drafters.recorder import Recorder
from draftline.spec_decode.protocol import DraftContext
from draftline.storage import replacing

FORMAT_VERSION = 1


class States:
    """For a text, [layers, tokens but the last, hidden size] in bf16."""

    def __init__(self, folder: Path, layers: Sequence[int], max_bytes: int, writers: int) -> None:
        self.folder, self.layers = folder / f"v{FORMAT_VERSION}", tuple(layers)
        self.folder.mkdir(parents=True, exist_ok=True)
        used = sum(path.stat().st_size for path in self.folder.glob("*.safetensors"))
        self._room = min(max_bytes - used, shutil.disk_usage(self.folder).free // 2) // writers

    def of(self, tokens: Sequence[int], target: Model) -> torch.Tensor:
        with suppress(OSError, SafetensorError):
            return load_file(self._path(tokens))["states"]
        return self.put(tokens, prefill(target.new_cache(), target, tokens[:-1], self.layers))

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

    def recorder(self) -> Recorder:
        """Saves the states of each answer as it ends."""

        def save(tokens: list[int], context: DraftContext) -> None:
            self.put(tokens, np.stack([context.hidden_states(layer) for layer in self.layers]))

        return Recorder(self.layers, save)
