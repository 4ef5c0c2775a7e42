"""SOAP (Vyas et al. 2024), on one side of each matrix: Adam in the eigenbasis of its gradients.

The target's states are strongly correlated, which this undoes. PyTorch's Muon has the same aim, but
works in bf16, which is very slow on most processors.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM, _MEMORY, _WEIGHT_DECAY = 0.9, 0.98, 0.03
_WIDEST = 1024  # a basis for inputs wider than this costs too much, so the outputs get one
_SAMPLE_EVERY, _ROTATE_EVERY = 3, 24  # steps


class Soap(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state, gradient = self.state[weight], weight.grad
                state["count"] = state.get("count", 0) + 1
                if weight.ndim < 2:
                    weight -= group["lr"] * _adam(state, gradient)
                    continue
                flip = weight.shape[1] > max(_WIDEST, weight.shape[0])
                if "basis" in state:  # a checkpoint's may have been chosen by another bound
                    flip = len(state["basis"]) != weight.shape[1]
                gradient = gradient.T if flip else gradient
                _follow_basis(state, gradient)
                change = _adam(state, gradient @ state["basis"]) @ state["basis"].T
                weight -= group["lr"] * ((change.T if flip else change) + _WEIGHT_DECAY * weight)


def _adam(state: dict[str, Any], gradient: Tensor) -> Tensor:
    if "mean" not in state:
        state["mean"], state["square"] = torch.zeros_like(gradient), torch.zeros_like(gradient)
    mean: Tensor = state["mean"].lerp_(gradient, 1 - _MOMENTUM) / (1 - _MOMENTUM ** state["count"])
    square = state["square"].lerp_(gradient.square(), 1 - _MEMORY) / (1 - _MEMORY ** state["count"])
    return mean.div_(square.sqrt_().add_(1e-9))


def _follow_basis(state: dict[str, Any], gradient: Tensor) -> None:
    """Training checkpoints store the gradients' covariance under the key "spread"."""
    count = state["count"]
    if count < _ROTATE_EVERY or count % _SAMPLE_EVERY == 0:
        state["spread"] = 0.95 * state.get("spread", 0) + gradient.T @ gradient
    if count in (1, 4, 10) or count % _ROTATE_EVERY == 0:
        covariance = state["spread"] / (state["spread"].trace() + 1e-30)
        covariance.diagonal().add_(1e-8)
        basis = torch.linalg.eigh(covariance).eigenvectors
        if "basis" in state:
            rotation = state["basis"].T @ basis
            state["mean"], state["square"] = (
                state["mean"] @ rotation,
                state["square"] @ rotation.square(),
            )
        state["basis"] = basis
