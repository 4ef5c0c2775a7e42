"""Medusa heads on the native kernels."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from draftline.backends.model import ModelInfo, States
from draftline.backends.native._kernels import Readout


@dataclass(frozen=True)
class NativeMedusa:
    readouts: list[Readout]
    info: ModelInfo

    @property
    def heads(self) -> int:
        return len(self.readouts)

    def logits(self, state: States, head: int, bands: NDArray[np.int32] | None) -> States:
        logits: States = self.readouts[head](state[None], bands)[0]
        return logits
