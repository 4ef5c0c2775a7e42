"""A copy of a transformers model whose linear layers are 4-bit, on PyTorch's own kernels."""

# ruff: noqa: SLF001  (PyTorch has no public names for these kernels)

from copy import deepcopy
from typing import Any

import torch

from draftline.backends.torch.network import Network
from draftline.errors import ModelError, one_line

_GROUP = 32  # inputs that share a scale


class Int4Linear(torch.nn.Module):
    """A weight is (level - 8) * scale + zero, with levels from 0 to 15."""

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        groups = linear.weight.detach().float().unflatten(1, (-1, _GROUP))
        low, high = groups.aminmax(dim=-1, keepdim=True)
        scales = ((high - low) / 15).clamp(min=1e-8)
        levels = ((groups - low) / scales).round().int().flatten(1)
        if levels.is_cuda:
            pairs = (levels[:, ::2] << 4 | levels[:, 1::2]).to(torch.uint8)
            packed = torch.ops.aten._convert_weight_to_int4pack(pairs, 2)
            self._multiply = torch.ops.aten._weight_int4pack_mm
        else:
            packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(levels, 2)
            self._multiply = torch.ops.aten._weight_int4pack_mm_for_cpu
        both = torch.cat([scales, low + 8 * scales], -1).transpose(0, 1).contiguous().bfloat16()
        self.packed, self.scales = (torch.nn.Parameter(tensor, False) for tensor in (packed, both))
        self.bias = linear.bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        flat = inputs.flatten(0, -2).bfloat16().contiguous()
        product = self._multiply(flat, self.packed, _GROUP, self.scales).to(inputs.dtype)
        result: torch.Tensor = product.unflatten(0, inputs.shape[:-1])
        return result if self.bias is None else result + self.bias


def int4_copy(network: Network) -> Any:
    """All else, the output matrix included, is shared with the original."""
    base = network.base
    linears = [
        module
        for module in base.modules()
        if type(module) is torch.nn.Linear
        and module is not base.get_output_embeddings()
        and module.weight.device.type in ("cpu", "cuda")
        and module.in_features % _GROUP == 0
        and module.out_features % 16 == 0
    ]
    try:
        copies: dict[int, Any] = {id(linear): Int4Linear(linear) for linear in linears}
    except RuntimeError as error:  # too little memory, or a GPU from before Ampere
        raise ModelError(
            f"cannot make an int4 copy of {network.name} ({one_line(error)}); use another draft"
        ) from error
    if not copies:
        raise ModelError(
            f"{network.name} has no linear layers that PyTorch can run in int4 on "
            f"{network.device}; use another draft"
        )
    return deepcopy(
        base, copies | {id(tensor): tensor for tensor in (*base.parameters(), *base.buffers())}
    )
