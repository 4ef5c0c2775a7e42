"""Moves arrays to a device without waiting for it."""

import torch

from draftline.sampling.logits import Array


def to_device(array: Array, device: torch.device) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array.to(device)
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
    if device.type != "cuda":
        return tensor.to(device)
    # A copy from memory that is not pinned may wait for all the work that is queued.
    return tensor.pin_memory().to(device, non_blocking=True)
