"""Loads checkpoints a few rows at a time, so that memory holds only the packed weights."""

from concurrent.futures import ThreadPoolExecutor

from draftline.backends.model import ModelInfo
from draftline.backends.native import _kernels, machine
from draftline.backends.native.config import Config, read_config
from draftline.backends.native.layout import Layout, Stack, lay_out
from draftline.backends.native.model import NativeModel
from draftline.backends.native.tensors import Tensor, Tensors
from draftline.errors import ModelError
from draftline.files import ModelFiles
from draftline.notices import report_loading

WEIGHT_FORMATS = ("stored", *_kernels.Format.__members__)

_CHUNK_WEIGHTS = 1 << 18  # small enough to be packed from the cache that it was read into


class NativeBackend:
    """Loads models that share one pool of threads, so that they never spin against each other."""

    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads or machine.default_threads()
        self.instruction_set = machine.instruction_set()
        try:
            self._pool = _kernels.Pool(self.threads)
        except RuntimeError as error:
            raise ModelError(f"cannot start {self.threads} threads; ask for fewer") from error

    def load(self, files: ModelFiles, weights: str = "stored") -> NativeModel:
        config = read_config(files)
        format = None if weights == "stored" else _kernels.Format[weights]
        layout = lay_out(config, Tensors(files), format)
        needed, free = sum(stack.nbytes for stack in layout.stacks()), machine.free_memory()
        too_large = f"{files.name} needs {needed / 1e9:.1f} GB for its weights"
        remedy = "use a smaller model" + ("" if weights == "int4" else ", or int8 or int4 weights")
        if needed > free:
            raise ModelError(f"{too_large} and {free / 1e9:.1f} GB of memory is free; {remedy}")
        try:
            architecture = _describe(config, layout, self._pack(files.name, layout.stacks()))
        except MemoryError as error:
            raise ModelError(f"{too_large}, more memory than it may take; {remedy}") from error
        info = ModelInfo(
            vocab_size=config.vocab_size,
            context_length=config.rope.context_length,
            layers=len(layout.layers),
            hidden_size=config.hidden_size,
            pass_bytes=sum(stack.nbytes for stack in (*layout.layer_stacks(), layout.output)),
            parameters=sum(stack.outputs * stack.inputs for stack in layout.layer_stacks()),
        )
        return NativeModel(info, _kernels.Model(architecture, self.instruction_set, self._pool))

    def _pack(self, name: str, stacks: list[Stack]) -> dict[Stack, _kernels.Matrix]:
        arena = _kernels.Arena()
        matrices = {
            it: _kernels.Matrix(arena, self.instruction_set, it.format, it.outputs, it.inputs)
            for it in stacks
        }

        def fill(stack: Stack) -> int:
            matrix = matrices[stack]
            step = max(_CHUNK_WEIGHTS // stack.inputs // _kernels.PANEL, 1) * _kernels.PANEL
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


def _describe(
    config: Config, layout: Layout, matrices: dict[Stack, _kernels.Matrix]
) -> _kernels.Architecture:
    def vector(*tensors: Tensor | None) -> list[float]:
        return [x for it in tensors if it for x in it.read_f32().tolist()]

    def linear(stack: Stack) -> _kernels.Linear:
        return _kernels.Linear(matrices[stack], vector(*stack.biases))

    layers = [
        _kernels.Layer(
            attention_norm=vector(layer.attention_norm),
            qkv=linear(layer.qkv),
            query_norm=vector(layer.query_norm),
            key_norm=vector(layer.key_norm),
            window=window,
            attention_out=linear(layer.attention_out),
            mlp_norm=vector(layer.mlp_norm),
            gate_up=linear(layer.gate_up),
            down=linear(layer.down),
        )
        for layer, window in zip(layout.layers, config.windows, strict=True)
    ]
    return _kernels.Architecture(
        heads=config.heads,
        kv_heads=config.kv_heads,
        head_dim=config.head_dim,
        norm_epsilon=config.norm_epsilon,
        rope_frequencies=config.rope.frequencies,
        rope_scale=config.rope.scale,
        embedding=matrices[layout.embedding],
        layers=layers,
        final_norm=vector(layout.final_norm),
        output=matrices[layout.output],
    )
