"""Stands in for CUDA graphs on a CPU, with the same demands on the code that is recorded."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_aten = torch.ops.aten
_WAITS = {_aten._local_scalar_dense, _aten.item, _aten.is_nonzero, _aten.nonzero, _aten.equal}
_WAITS.add(_aten._grouped_mm)  # as before Hopper


class Tape(TorchDispatchMode):
    """Notes each operation with the very tensors that it read and wrote."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        if operation.overloadpacket in _WAITS:
            raise RuntimeError("called a synchronizing operation")
        result = operation(*arguments, **named or {})
        self.steps.append((operation, arguments, named or {}, result))
        return result


class TapeRecorder:
    recordings = 0

    def record(self, work):
        work()
        with Tape() as tape:
            outcome = work()
        TapeRecorder.recordings += 1

        def replay():
            for operation, arguments, named, result in tape.steps:
                fresh = operation(*arguments, **named)
                for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)
            return outcome

        return replay


def as_on_a_gpu(model):
    """Gives a model on the CPU the path that it takes on a GPU."""
    from draftline.backends.torch.graphs import Graphs

    model.network.keeps_tensors = True
    model.use_graphs(Graphs(model.network.name, TapeRecorder))
    return model
