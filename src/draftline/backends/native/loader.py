"""Loads checkpoints a few rows at a time, so that memory holds only the packed weights."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

from draftline.backends import machine
from draftline.backends.model import Model, ModelInfo
from draftline.backends.native import _kernels
from draftline.backends.native.config import Config, read_config
from draftline.backends.native.layout import Layout, Stack, lay_out
from draftline.backends.native.model import NativeModel
from draftline.backends.native.tensors import Tensor, Tensors
from draftline.checkpoint.files import ModelFiles
from draftline.errors import ModelError, UsageError
from draftline.logger import log, report_loading

WEIGHT_FORMATS = ("stored", *_kernels.Format.__members__)

Packed = Mapping[Stack, _kernels.Matrix]

_CHUNK_WEIGHTS = 1 << 18  # small enough to be packed from the cache that it was read into


class NativeBackend:
    """Loads models that share one pool of threads, so that they never spin against each other."""

    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads or machine.default_threads()
        self.instruction_set = _instruction_set()
        try:
            self._pool = _kernels.Pool(self.threads)
        except RuntimeError as error:
            raise ModelError(f"cannot start {self.threads} threads; ask for fewer") from error

    def load(self, files: ModelFiles, weights: str = "stored") -> NativeModel:
        config = read_config(files)
        layout = lay_out(config, Tensors(files), format_named(weights))
        return self.assemble(files.name, config, layout, {})

    def assemble(self, name: str, config: Config, layout: Layout, packed: Packed) -> NativeModel:
        """Matrices that are among `packed` are shared."""
        matrices = self._matrices(name, layout.stacks(), packed)
        architecture = _architecture(config, layout, matrices)
        network = _kernels.Model(architecture, self.instruction_set, self._pool)
        pass_bytes, parameters = layout.sizes()
        info = ModelInfo(
            vocab_size=layout.output.outputs,
            context_length=config.context_length,
            layers=len(layout.layers),
            hidden_size=config.hidden_size,
            pass_bytes=pass_bytes,
            parameters=parameters,
            own_bytes=sum(it.nbytes for it in matrices if it not in packed),
            kv_bytes_per_token=network.new_cache().page_bytes // _kernels.PAGE_SLOTS,
            free_tokens=8 if "avx512" in self.instruction_set else 5,  # the planner learns the rest
            page_size=_kernels.PAGE_SLOTS,
        )
        return NativeModel(info, layout, matrices, network)

    def projections(
        self, name: str, stacks: list[Stack], packed: Packed
    ) -> dict[Stack, _kernels.Projection]:
        matrices = self._matrices(name, stacks, packed)
        return {
            it: _kernels.Projection(_linear(it, matrices), self.instruction_set, self._pool)
            for it in stacks
        }

    def describe(self, model: Model) -> dict[str, Any]:
        return {"backend": "native", "kernels": self.instruction_set, "threads": self.threads}

    def _matrices(self, name: str, stacks: list[Stack], packed: Packed) -> Packed:
        new = [it for it in dict.fromkeys(stacks) if it not in packed]
        needed, free = sum(stack.nbytes for stack in new), machine.free_memory()
        too_large = f"{name} needs {needed / 1e9:.1f} GB for its weights"
        least = any(it.format is _kernels.Format.int4 for it in new)
        remedy = "use a smaller model" + ("" if least else ", or int8 or int4 weights")
        if needed > free:
            raise ModelError(f"{too_large} and {free / 1e9:.1f} GB of memory is free; {remedy}")
        try:
            return {**packed, **self._pack(name, new)}
        except MemoryError as error:
            raise ModelError(f"{too_large}, more memory than it may take; {remedy}") from error

    def _pack(self, name: str, stacks: list[Stack]) -> dict[Stack, _kernels.Matrix]:
        arena = _kernels.Arena()
        matrices = {
            it: _kernels.Matrix(arena, self.instruction_set, it.format, it.outputs, it.inputs)
            for it in stacks
        }

        def fill(stack: Stack) -> int:
            matrix = matrices[stack]
            step = max(_CHUNK_WEIGHTS // stack.inputs // _kernels.BAND, 1) * _kernels.BAND
            for first in range(0, stack.outputs, step):
                matrix.fill(first, *stack.read(first, first + step))
            return stack.nbytes

        done, total = 0, sum(stack.nbytes for stack in stacks)
        workers = ThreadPoolExecutor(min(self.threads, 16))
        try:
            for size in workers.map(fill, sorted(stacks, key=lambda it: -it.nbytes)):
                done += size
                report_loading(name, done / total)
        finally:
            workers.shutdown(cancel_futures=True)
        return matrices


def format_named(weights: str) -> _kernels.Format | None:
    return None if weights == "stored" else _kernels.Format[weights]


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


def _linear(stack: Stack, matrices: Packed) -> _kernels.Linear:
    biases = [x for it in stack.biases for x in it.read_f32().tolist()]
    return _kernels.Linear(matrices[stack], biases)


def _architecture(config: Config, layout: Layout, matrices: Packed) -> _kernels.Architecture:
    def norm(tensor: Tensor | None) -> list[float]:
        weights: list[float] = (tensor.read_f32() + config.family.gemma).tolist() if tensor else []
        return weights

    linear = partial(_linear, matrices=matrices)
    ropes = list(dict.fromkeys(layer.rope for layer in config.layers))
    layers = [
        _kernels.Layer(
            attention_norm=norm(layer.attention_norm),
            qkv=linear(layer.qkv),
            query_norm=norm(layer.query_norm),
            key_norm=norm(layer.key_norm),
            rope=ropes.index(kind.rope),
            window=kind.window,
            attention_out=linear(layer.attention_out),
            attention_out_norm=norm(layer.attention_out_norm),
            mlp_norm=norm(layer.mlp_norm),
            gate_up=linear(layer.gate_up),
            down=linear(layer.down),
            down_norm=norm(layer.down_norm),
            token_norm=norm(layer.token_norm),
            normed_residual=layer.normed_residual,
        )
        for layer, kind in zip(layout.layers, config.layers, strict=True)
    ]
    return _kernels.Architecture(
        heads=config.heads,
        kv_heads=config.kv_heads,
        head_dim=config.head_dim,
        norm_epsilon=config.norm_epsilon,
        embedding_scale=config.embedding_scale,
        query_scale=config.query_scale,
        activation=config.activation,
        ropes=[
            _kernels.Rope(it.frequencies, it.scale) if it else _kernels.Rope([], 1) for it in ropes
        ],
        embedding=matrices[layout.embedding],
        layers=layers,
        final_norm=norm(layout.final_norm),
        output=matrices[layout.output],
        entry=linear(layout.entry) if layout.entry else None,
    )
