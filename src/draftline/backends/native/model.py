"""The Model and HeadModel protocols on the native kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from draftline.backends import machine
from draftline.backends.model import Cache, ModelInfo, Output, SequenceInput
from draftline.backends.native import _kernels
from draftline.backends.native.layout import Layout, Segment
from draftline.errors import ModelError


@dataclass(frozen=True)
class NativeModel:
    info: ModelInfo
    layout: Layout
    matrices: Mapping[Segment, _kernels.Matrix]
    network: _kernels.Model
    _skipped: tuple[int, ...] = ()

    @property
    def kv_bytes(self) -> int:
        return self.network.kv_bytes

    def free_memory(self) -> int:
        return machine.free_memory()

    def new_cache(self) -> Cache:
        return self.network.new_cache()

    def without(self, blocks: Sequence[int], *, briefly: bool = False) -> "NativeModel":
        info = replace(self.info, **self.layout.sizes(blocks), own_bytes=0)
        return replace(self, info=info, _skipped=tuple(blocks))

    def forward(
        self, batch: Sequence[SequenceInput], hidden_layers: Sequence[int] = ()
    ) -> list[Output]:
        try:
            logits, hidden, peaks = self.network.forward(batch, hidden_layers, self._skipped)
        except MemoryError as error:
            raise ModelError("no memory is left for the KV cache; use a shorter text") from error
        if len(batch) == 1:
            return [Output(logits, hidden, peaks)]
        outputs = []
        for seq in batch:
            rows = len(seq.logits_indices)
            count = rows if self.layout.head else len(seq.tokens)
            outputs.append(Output(logits[:rows], hidden[:, :count], peaks[:rows]))
            logits, hidden, peaks = logits[rows:], hidden[:, count:], peaks[rows:]
        return outputs
