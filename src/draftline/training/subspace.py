"""A head that is narrower than its target starts from the target's own tables and states, each
projected onto the directions that matter most."""

import math

import torch
from torch import Tensor

_WIDTH_PER_ROOT_TOKEN, _WIDTH_STEP, _MIN_WIDTH = 1.2, 128, 256


def width_for(tokens: int, hidden_size: int) -> int:
    """A head's weights, and so both its time for a token and the text that it needs, grow with the
    square of its width. This keeps them in proportion to the text that the budget has bought."""
    width = max(
        round(_WIDTH_PER_ROOT_TOKEN * math.sqrt(tokens) / _WIDTH_STEP) * _WIDTH_STEP, _MIN_WIDTH
    )
    return width if width < 0.75 * hidden_size else hidden_size


def principal_directions(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """[count, columns] with the largest first, and the root mean square of the rows along each.
    That has a floor, since a small sample leaves some directions out."""
    squares, directions = torch.linalg.eigh(rows.T @ rows / len(rows))
    lengths = squares.flip(0)[:count].clamp(min=0).sqrt()
    return directions.flip(1).T[:count].contiguous(), lengths.maximum(lengths.mean() / 4 + 1e-12)


def logit_factors(output: Tensor, final: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Two [width, hidden size] matrices, for the rows of the output matrix and for final states,
    whose products give the logits with the least squared error. The second leaves these states with
    a root mean square of about 1."""
    directions, sizes = principal_directions(final, final.shape[1])
    sizes = sizes + sizes.median() / 4
    centred = output - output.mean(0)  # a softmax does not see the mean
    kept, _ = principal_directions(centred @ directions.T * sizes, width)
    return kept * sizes @ directions, kept / sizes @ directions


def projected(table: Tensor, directions: Tensor) -> Tensor:
    with torch.autocast(table.device.type, enabled=False):
        return table.float() @ directions.T
