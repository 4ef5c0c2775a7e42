"""The target's hidden states for a sequence, kept beside its KV cache for drafters."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from draftline.backends.model import ModelInfo
from draftline.errors import UsageError
from draftline.spec_decode.base import BaseDrafter


def hidden_layers_of(drafters: Sequence[BaseDrafter], target: ModelInfo) -> dict[int, int]:
    """Each layer as a drafter names it, and as the model does."""
    states, layers = range(target.layers + 1), dict[int, int]()
    for drafter in drafters:
        try:
            layers |= {layer: states[layer] for layer in drafter.hidden_layers}
        except (IndexError, TypeError):
            raise UsageError(
                f"hidden_layers of the drafter {drafter.name} must list layers of the target, "
                f"from 0 to {target.layers}, or from the end as -1"
            ) from None
    return layers


class HiddenStateCache:
    def __init__(self, layers: Sequence[int], hidden_size: int) -> None:
        self._layers, self.length = layers, 0
        self._states = np.empty((len(layers), 0, hidden_size), np.float32)

    @property
    def nbytes(self) -> int:
        """The pages beyond these are untouched."""
        return self._states[:, : self.length].nbytes

    def fork(self, length: int) -> "HiddenStateCache":
        other = HiddenStateCache(self._layers, self._states.shape[2])
        if self._layers:
            other.extend(self._states[:, :length])
        return other

    def extend(self, states: NDArray[np.float32]) -> None:
        """`states` is [layers, tokens, hidden size]."""
        end = self.length + states.shape[1]
        if end > self._states.shape[1]:
            old = self._states[:, : self.length]
            self._states = np.empty((len(old), 2 * end, old.shape[2]), np.float32)
            self._states[:, : self.length] = old
        self._states[:, self.length : end] = states
        self.length = end

    def of_layer(self, layer: int) -> NDArray[np.float32]:
        if layer not in self._layers:
            raise UsageError(f"layer {layer} is not among the drafter's hidden_layers")
        view = self._states[self._layers.index(layer), : self.length]
        view.flags.writeable = False
        return view
