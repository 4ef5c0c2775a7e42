"""What a head has to agree on with its target."""

from collections.abc import Sequence
from dataclasses import dataclass

from draftline.checkpoint.config import Config
from draftline.errors import ModelError

FINAL = -1
"""Among a target's layers, the output of its final norm."""


@dataclass(frozen=True)
class TargetShape:
    vocab_size: int
    hidden_size: int
    layers: int
    config: Config


def check_fit(head: str, target: TargetShape, hidden_size: int, vocab_size: int) -> None:
    for name, expected, found in (
        ("hidden size", hidden_size, target.hidden_size),
        ("vocabulary", vocab_size, target.vocab_size),
    ):
        if expected != found:
            raise misfit(head, f"it is for a {name} of {expected} and the target's is {found}")


def check_layers(head: str, target: TargetShape, layers: Sequence[int]) -> None:
    if not all(0 <= layer <= target.layers for layer in layers):
        listed = ", ".join(map(str, layers))
        raise misfit(head, f"it reads layers {listed} and the target has {target.layers}")


def misfit(head: str, cause: str) -> ModelError:
    return ModelError(
        f"the head {head} was made for another model: {cause}; use one that was trained "
        "for this model, or make one with `draftline train`"
    )
