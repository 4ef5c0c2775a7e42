"""The Model protocol on the native kernels."""

from collections.abc import Sequence
from dataclasses import dataclass

from draftline.backends import machine
from draftline.backends.model import Cache, ModelInfo, Output, Rows
from draftline.backends.native import _kernels
from draftline.errors import ModelError


@dataclass(frozen=True)
class NativeModel:
    info: ModelInfo
    _network: _kernels.Model

    @property
    def kv_bytes(self) -> int:
        return self._network.kv_bytes

    def free_memory(self) -> int:
        return machine.free_memory()

    def new_cache(self) -> Cache:
        return self._network.new_cache()

    def forward(self, batch: Sequence[Rows], hidden_layers: Sequence[int] = ()) -> list[Output]:
        try:
            logits, hidden = self._network.forward(
                [(rows.cache, rows.tokens, rows.parents, rows.wanted) for rows in batch],
                hidden_layers,
            )
        except MemoryError as error:
            raise ModelError("no memory is left for the KV cache; use a shorter text") from error
        outputs = []
        for rows in batch:
            wanted, count = len(rows.wanted), len(rows.tokens)
            outputs.append(Output(logits[:wanted], hidden[:, :count]))
            logits, hidden = logits[wanted:], hidden[:, count:]
        return outputs
