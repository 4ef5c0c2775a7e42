"""Fills matrices a few rows at a time, so that memory holds only the packed weights."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from draftline.backends.native import _kernels
from draftline.backends.native.assembly import Matrices
from draftline.backends.native.layout import Segment
from draftline.backends.native.weight_cache import CacheEntry
from draftline.logger import report_loading

_CHUNK_WEIGHTS = 1 << 18  # small enough to be packed from the cache that it was read into


def pack(name: str, segments: Sequence[Segment], instruction_set: str, threads: int) -> Matrices:
    arena = _kernels.Arena()
    matrices = {
        segment: _kernels.Matrix(
            arena,
            instruction_set,
            segment.format,
            segment.outputs,
            segment.inputs,
            segment.experts,
            segment.factors(),
        )
        for segment in segments
    }
    entry = CacheEntry(matrices, instruction_set)

    def fill(segment: Segment) -> int:
        if not entry.restore(segment):
            step = max(_CHUNK_WEIGHTS // segment.inputs // _kernels.BAND, 1) * _kernels.BAND
            step = segment.outputs if segment.tensors[0].expert(0).is_read_whole else step
            matrix, firsts = matrices[segment], range(0, segment.outputs, step)
            for expert, first in product(range(segment.experts), firsts):
                matrix.fill(first, *segment.read(first, first + step, expert), expert)
        return segment.nbytes

    done, total = 0, sum(segment.nbytes for segment in segments)
    workers = ThreadPoolExecutor(min(threads, 16))
    try:
        for size in workers.map(fill, sorted(segments, key=lambda segment: -segment.nbytes)):
            done += size
            report_loading(name, done / total)
    finally:
        workers.shutdown(cancel_futures=True)
    entry.save()
    return matrices
