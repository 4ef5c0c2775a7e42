"""Medusa heads beside a target that runs on PyTorch."""

from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray
from torch.nn import functional

from draftline.backends.model import ModelInfo, States
from draftline.backends.torch.head_output import HeadOutput
from draftline.backends.torch.network import Network
from draftline.models.heads.medusa import Medusa
from draftline.sampling.logits import Array


class TorchMedusa:
    def __init__(self, head: Medusa, target: Network, info: ModelInfo) -> None:
        self._target, self.heads = target, len(head.heads)
        load = cache(target.load)
        self._blocks = [
            [(load(weight), load(bias) if bias else None) for weight, bias in branch.blocks]
            for branch in head.heads
        ]
        matrices = [
            load(branch.output) if branch.output else target.tables()[1].to(target.device)
            for branch in head.heads
        ]
        self._outputs = [
            HeadOutput(matrix, head.vocabulary, info.vocab_size) for matrix in matrices
        ]
        blocks = sum(weight.nbytes for chain in self._blocks for weight, _ in chain)
        outputs = sum(
            load(tensor).nbytes for tensor in {branch.output for branch in head.heads} if tensor
        )
        read = blocks + sum(matrix.nbytes for matrix in matrices)
        self.info = replace(info, pass_bytes=read, own_bytes=blocks + outputs)

    def logits(self, state: States, head: int, bands: NDArray[np.int32] | None) -> Array:
        with self._target.running():
            hidden = self._target.tensor_of(state[None])
            for weight, bias in self._blocks[head]:
                hidden = hidden + functional.silu(functional.linear(hidden, weight, bias))
            return self._target.output(self._outputs[head].logits(hidden, bands), None).logits[0]
