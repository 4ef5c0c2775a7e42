"""Refuses a model whose weights do not fit in memory, and names the format that would."""

from collections.abc import Iterable

from draftline.backends import machine
from draftline.backends.native.layout import Layout, Segment
from draftline.checkpoint.tensors import BLOCK_TYPES
from draftline.errors import ModelError

_FILE_BITS = {"Q8_0": 8.5, "Q6_K": 6.6, "Q5_K_M": 5.7, "Q4_K_M": 4.9, "Q3_K_M": 4, "Q2_K": 3.2}
"""About how many a weight takes in each of GGUF's usual files."""


def check_fit(name: str, layout: Layout) -> None:
    if _size(layout.segments()) > (free := machine.free_memory()):
        cause = f"and {free / 1e9:.1f} GB of memory is free"
        raise too_large(name, layout.segments(), cause, _what_fits(layout, free))


def too_large(
    name: str, segments: Iterable[Segment], cause: str, remedy: str = "a smaller model or format"
) -> ModelError:
    size = _size(segments) / 1e9
    return ModelError(f"{name} needs {size:.1f} GB for its weights, {cause}; use {remedy}")


def _size(segments: Iterable[Segment]) -> int:
    return sum(segment.nbytes for segment in set(segments))


def _what_fits(layout: Layout, free: int) -> str:
    """The most accurate format that leaves a twentieth of the memory for caches."""
    segments, sizes = set(layout.segments()), dict[str, float]()
    if not any(segment.tensors[0].dtype in BLOCK_TYPES for segment in segments):
        for weights in ("bf16", "int8", "int4"):
            smaller = Layout(layout.spec, layout.tensors, weights)
            sizes[f"--weights {weights}"] = _size(smaller.segments())
    count = sum(segment.experts * segment.outputs * segment.inputs for segment in segments)
    sizes |= {f"a GGUF file in {name}": count * bits / 8 for name, bits in _FILE_BITS.items()}
    fitting = (
        f"{name}, which needs about {size / 1e9:.1f} GB"
        for name, size in sizes.items()
        if size < 0.95 * free
    )
    return next(fitting, "a smaller model")
