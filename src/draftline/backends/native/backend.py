"""The native back end. It loads a few rows at a time, so memory holds only the packed weights."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftline.backends import machine
from draftline.backends.model import ModelInfo, States, Window
from draftline.backends.native import _kernels
from draftline.backends.native.assembly import Assembler, Matrices, linear_of
from draftline.backends.native.fit import check_fit, too_large
from draftline.backends.native.layout import WEIGHT_FORMATS, Layout, Role, Segment, segment_of
from draftline.backends.native.medusa import NativeMedusa
from draftline.backends.native.model import NativeModel
from draftline.backends.native.packing import pack
from draftline.backends.native.prefix_store import NativePrefixStore
from draftline.backends.native.shared import SharedResources
from draftline.checkpoint.protocol import Checkpoint
from draftline.checkpoint.tensors import Tensor
from draftline.errors import ModelError, UsageError
from draftline.logger import log
from draftline.models.heads.medusa import Medusa
from draftline.models.heads.mtp import TransformersMtp
from draftline.models.heads.spec import DecoderHead
from draftline.models.registry import bind, read_spec

_USUAL_RECORDS = 16  # of recent and pending tokens, that a decoding sequence holds


class NativeBackend:
    """Loads models that share one pool of threads, so that they never spin against each other."""

    on_cpu = True
    weight_formats = WEIGHT_FORMATS

    def __init__(
        self,
        threads: int | None = None,
        max_context: int | None = None,
        shared: SharedResources | None = None,
    ) -> None:
        self._max_context, self._shared = max_context, shared
        self.threads = threads or machine.default_threads()
        self.instruction_set = _instruction_set()
        try:
            self._pool = (shared and shared.pool) or _kernels.Pool(self.threads)
        except RuntimeError as error:
            raise ModelError(f"cannot start {self.threads} threads; ask for fewer") from error
        if shared:
            shared.pool = self._pool

    @staticmethod
    def check(checkpoint: Checkpoint) -> None:
        read_spec(checkpoint.config)

    def load(self, checkpoint: Checkpoint, weights: str = "stored") -> NativeModel:
        spec = read_spec(checkpoint.config, max_context=self._max_context)
        if remote := checkpoint.remote_tensors():
            check_fit(checkpoint.name, Layout(spec, bind(spec, remote), weights))
        layout = Layout(spec, bind(spec, checkpoint.tensors()), weights)
        held = self._shared.matrices() if self._shared else {}
        held = {segment: held[segment] for segment in layout.segments() if segment in held}
        if not held:
            check_fit(checkpoint.name, layout)
        return self._assemble(checkpoint.name, layout, held)

    def load_int4_copy(self, checkpoint: Checkpoint, target: NativeModel) -> NativeModel:
        return self.load(checkpoint, "int4")

    def load_head(
        self, name: str, head: DecoderHead | TransformersMtp, target: NativeModel, weights: str
    ) -> NativeModel:
        if isinstance(head, TransformersMtp):
            raise ModelError("this family's MTP head runs on PyTorch alone; use that back end")
        layout = Layout(head.spec, head.tensors, weights, target.layout)
        return self._assemble(name, layout, target.matrices, target, head.vocabulary)

    def load_medusa(
        self, name: str, head: Medusa, target: NativeModel, weights: str
    ) -> NativeMedusa:
        chains: list[list[tuple[Segment, Tensor | None]]] = []
        for branch in head.heads:
            blocks = [(segment_of(weight, weights), bias) for weight, bias in branch.blocks]
            own = branch.output and segment_of(branch.output, weights, Role.OUTPUT)
            chains.append([*blocks, (own or target.layout.output, None)])
        segments = [segment for chain in chains for segment, _ in chain]
        matrices = self._matrices(name, segments, target.matrices)
        info = replace(
            target.info,
            pass_bytes=sum(segment.nbytes for segment in segments),
            own_bytes=_new_bytes(matrices, target.matrices),
        )
        token_ids = None if head.vocabulary is None else head.vocabulary.astype(np.int32)
        readouts = [
            _kernels.Readout(
                [linear_of([block], [bias] if bias else [], matrices) for block, bias in blocks],
                _kernels.OutputStage(matrices[output], 1, 0, token_ids, info.vocab_size),
                self.instruction_set,
                self._pool,
            )
            for *blocks, (output, _) in chains
        ]
        return NativeMedusa(readouts, info)

    def tables(self, model: NativeModel) -> tuple[States, States]:
        embedding, output = model.layout.embedding, model.layout.output
        values = embedding.tensors[0].read_f32()
        return values, values if output == embedding else output.tensors[0].read_f32()

    def logits_of(self, model: NativeModel, final_states: States) -> States:
        output = Assembler(model.layout, model.matrices).output(None)
        return _kernels.Readout([], output, self.instruction_set, self._pool)(final_states)

    def prefix_store(self, folder: Path, limit: int) -> NativePrefixStore:
        return NativePrefixStore(self.instruction_set, folder, limit)

    def describe(self, model: NativeModel) -> dict[str, Any]:
        return {"backend": "native", "kernels": self.instruction_set, "threads": self.threads}

    def _assemble(
        self,
        name: str,
        layout: Layout,
        shared: Matrices,
        target: NativeModel | None = None,
        token_ids: NDArray[np.int64] | None = None,
    ) -> NativeModel:
        """`shared` are matrices that are in memory already. The last two are for a head."""
        matrices = self._matrices(name, layout.segments(), shared)
        assembler = Assembler(layout, matrices)
        head = assembler.head(target.network if target else None)
        spec = assembler.model(assembler.output(token_ids), head)
        network = _kernels.Model(spec, self.instruction_set, self._pool)
        sizes, empty = layout.sizes(), network.new_cache()
        (_, page_bytes), *windows = empty.groups
        page, chunk = _kernels.PAGE_SLOTS, _prefill_chunk(sizes["expert_density"])
        # A window also holds the last kept path and the pending tokens, and may begin in mid-page.
        beyond_window = _kernels.WINDOW_SLACK + 2 * chunk + page
        info = ModelInfo(
            vocab_size=layout.embedding.outputs,
            context_length=layout.spec.context_length,
            layers=len(layout.spec.layers),
            hidden_size=layout.spec.hidden_size,
            **sizes,
            own_bytes=_new_bytes(matrices, shared),
            kv_bytes_per_token=page_bytes // page,
            windows=tuple(Window(size + beyond_window, nbytes // page) for size, nbytes in windows),
            state_bytes=empty.matrix_bytes + _USUAL_RECORDS * empty.record_bytes,
            prefill_chunk=chunk,
            page_size=page,
            free_tokens=self._free_tokens(layout),
            batch_invariant=True,
        )
        model = NativeModel(info, layout, matrices, network)
        if self._shared:
            self._shared.add(model)
        return model

    def _free_tokens(self, layout: Layout) -> float:
        """A first guess. The planner learns the rest."""
        if self.instruction_set == "avx512" and layout.output.format == "w8a8":
            return 12
        return 8 if "avx512" in self.instruction_set else 5

    def _matrices(self, name: str, segments: Sequence[Segment], shared: Matrices) -> Matrices:
        """Those in `shared`, and whichever of `segments` it lacks."""
        new = [segment for segment in dict.fromkeys(segments) if segment not in shared]
        try:
            return {**shared, **pack(name, new, self.instruction_set, self.threads)}
        except MemoryError as error:
            raise too_large(name, new, "more memory than it may take") from error


def _prefill_chunk(expert_density: float) -> int:
    """Experts share out a chunk, and each unpacks its weights for its own few rows. A longer chunk
    would hold up other requests, and a hybrid keeps a record of each of its tokens."""
    return 96 if expert_density == 1 else 256 if expert_density >= 1 / 16 else 512


def _new_bytes(matrices: Matrices, shared: Matrices) -> int:
    return sum(segment.nbytes for segment in matrices if segment not in shared)


def _instruction_set() -> str:
    """The fastest kernels that work on this processor, unless DRAFTLINE_KERNELS names others."""
    usable = _kernels.instruction_sets()
    name = os.environ.get("DRAFTLINE_KERNELS") or usable[0]
    if name not in usable:
        raise UsageError(f"DRAFTLINE_KERNELS is {name!r}; this processor runs {', '.join(usable)}")
    return next(filter(_works, usable[usable.index(name) :]))


@cache
def _works(name: str) -> bool:
    """Not every compiler and processor has been tried with every set."""
    if name == "portable" or _kernels.agrees_with_portable(name):
        return True
    log.warning(
        "the %s kernels give wrong results here, so slower ones run; please report it", name
    )
    return False
