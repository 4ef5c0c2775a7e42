"""Replays passes as CUDA graphs, since launching their kernels one by one takes longer than
running them. Passes are padded to a few shapes, and each shape is captured once."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

import torch

from draftline.backends.torch.network import Computed
from draftline.backends.torch.padding import Padded
from draftline.errors import one_line
from draftline.logger import log

_RETRY_PASSES = 1000
"""After a capture has run out of memory, this many passes that have no graph run without one."""

Inputs = Padded[torch.Tensor]


class Recorder(Protocol):
    def record(self, work: Callable[[], Computed]) -> Callable[[], Computed]:
        """Returns a function that repeats the work on the same memory, with no Python."""


class CudaRecorder:
    """Its graphs share their working memory, so a result lasts only until the next replay."""

    def __init__(self, device: torch.device) -> None:
        self._cuda: Any = torch.cuda
        self._device, self._stream = device, self._cuda.Stream(device)
        self._memory = self._cuda.graph_pool_handle()

    def record(self, work: Callable[[], Computed]) -> Callable[[], Computed]:
        cuda = self._cuda
        with cuda.device(self._device):
            self._rehearse(work)
            graph = cuda.CUDAGraph()
            with cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
                result = work()

        def replay() -> Computed:
            graph.replay()
            return result

        return replay

    def _rehearse(self, work: Callable[[], Computed]) -> None:
        """Lets libraries set themselves up, then finds any wait for the device. That would spoil
        a capture, and here only raises."""
        cuda, mode = self._cuda, self._cuda.get_sync_debug_mode()
        self._stream.wait_stream(cuda.current_stream())
        try:
            with cuda.stream(self._stream):
                work()
                cuda.set_sync_debug_mode("error")
                work()
        finally:
            cuda.set_sync_debug_mode(mode)
            cuda.current_stream().wait_stream(self._stream)


class Graphs:
    def __init__(self, name: str, new_recorder: Callable[[], Recorder]) -> None:
        self._name, self._new_recorder, self.working = name, new_recorder, True
        self._passes_until_capture = 0
        self.forget()

    def forget(self) -> None:
        """For when memory that the graphs read has moved."""
        self._recorded: dict[Hashable, tuple[Inputs, Callable[[], Computed]]] = {}
        self._results: dict[Hashable, torch.Tensor] = {}
        self._recorder = self._new_recorder()

    def run(self, key: Hashable, inputs: Inputs, work: Callable[[Inputs], Computed]) -> Computed:
        """`key` stands for the shape and all else that `work` depends on. Doing the work twice
        must be harmless."""
        if key not in self._recorded and not self._capture(key, inputs, work):
            return work(inputs)
        held, replay = self._recorded[key]
        for buffer, values in zip(held, inputs, strict=True):
            buffer.copy_(values)
        return replay()

    def _capture(self, key: Hashable, inputs: Inputs, work: Callable[[Inputs], Computed]) -> bool:
        if self._passes_until_capture:
            self._passes_until_capture -= 1
            return False

        def work_into_shared_results() -> Computed:
            computed = work(held)
            hidden = None if computed.hidden is None else self._shared("hidden", computed.hidden)
            return Computed(self._shared("logits", computed.logits), hidden, None)

        try:
            held = Padded(*(tensor.clone() for tensor in inputs))
            self._recorded[key] = held, self._recorder.record(work_into_shared_results)
        except torch.OutOfMemoryError:
            self._passes_until_capture = _RETRY_PASSES
        except RuntimeError as error:
            log.info("%s runs without CUDA graphs (%s)", self._name, one_line(error))
            self.working = False
            self.forget()
        return key in self._recorded

    def _shared(self, name: str, result: torch.Tensor) -> torch.Tensor:
        """Copies a result into the buffer that all graphs use for results of its size."""
        if (key := (name, result.numel())) not in self._results:
            self._results[key] = result.new_empty(result.numel())
        return self._results[key].view(result.shape).copy_(result)
