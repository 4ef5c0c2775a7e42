"""What the models of one server have in common: a pool of threads, and equal weights."""

from itertools import count
from weakref import WeakValueDictionary

from draftline.backends.native import _kernels
from draftline.backends.native.assembly import Matrices
from draftline.backends.native.model import NativeModel


class SharedResources:
    """It keeps no model alive. Models must be loaded one at a time."""

    def __init__(self) -> None:
        self.pool: _kernels.Pool | None = None
        self._models, self._numbers = WeakValueDictionary[int, NativeModel](), count()

    def add(self, model: NativeModel) -> None:
        self._models[next(self._numbers)] = model

    def matrices(self) -> Matrices:
        """Returns those of every live model, so that a draft or a blob is in memory only once."""
        models = list(self._models.values())
        return {segment: matrix for model in models for segment, matrix in model.matrices.items()}

    def weight_bytes(self) -> int:
        return sum(segment.nbytes for segment in self.matrices())
