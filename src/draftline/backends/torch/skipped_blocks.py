"""Leaves attention and MLP blocks out of a transformers model's pass, by making them give zeros."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from draftline.backends.torch.network import Network
from draftline.errors import ModelError

_ATTENTION, _MLP = ("self_attn", "attn", "attention"), ("mlp", "feed_forward")


def blocks_of(network: Network, layers: int) -> list[Any]:
    """Each layer's attention, then its MLP."""
    for stack in network.base.modules():
        if isinstance(stack, torch.nn.ModuleList) and len(stack) == layers:
            blocks = [
                next((getattr(layer, name) for name in names if hasattr(layer, name)), None)
                for layer in stack
                for names in (_ATTENTION, _MLP)
            ]
            if None not in blocks:
                return blocks
    raise ModelError(
        f"the layers of {network.name} are not an attention block and an MLP each, so none can be "
        "skipped; use another draft"
    )


@contextmanager
def zeroed(blocks: Mapping[int, Any]) -> Iterator[None]:
    # accelerate gives a module that it has placed a `forward` of its own.
    own = {index: vars(block).get("forward") for index, block in blocks.items()}
    for index, block in blocks.items():
        block.forward = _no_mlp if index % 2 else _no_attention
    try:
        yield
    finally:
        for index, forward in own.items():
            del blocks[index].forward
            if forward:
                blocks[index].forward = forward


def _no_mlp(hidden_states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return torch.zeros_like(hidden_states)


def _no_attention(hidden_states: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, None]:
    return torch.zeros_like(hidden_states), None
