"""What a head has to agree on with its target."""

from typing import Protocol

from draftline.errors import ModelError

FINAL = -1
"""Among a target's layers, the output of its final norm."""


class TargetShape(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def hidden_size(self) -> int: ...

    @property
    def layers(self) -> int: ...


def check_fit(head: str, target: TargetShape, hidden_size: int, vocab_size: int) -> None:
    for name, expected, found in (
        ("hidden size", hidden_size, target.hidden_size),
        ("vocabulary", vocab_size, target.vocab_size),
    ):
        if expected != found:
            raise misfit(head, f"it is for a {name} of {expected} and the target's is {found}")


def misfit(head: str, cause: str) -> ModelError:
    return ModelError(
        f"the head {head} was made for another model: {cause}; use one that was trained "
        "for this model, or make one with `draftline train`"
    )
