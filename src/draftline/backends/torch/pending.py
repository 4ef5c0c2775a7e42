"""What both kinds of cache demand of their arguments. The extension checks the same for its own."""

from collections.abc import Sequence
from itertools import pairwise

from draftline.backends.model import COMMITTED


def check_parents(parents: Sequence[int], pending: int) -> None:
    """`parents` are those of new rows, which follow `pending` earlier ones."""
    if any(not COMMITTED <= it < row for row, it in enumerate(parents, pending)):
        raise ValueError("a parent must come before its child")


def check_path(path: Sequence[int], parents: Sequence[int]) -> None:
    for parent, row in pairwise([COMMITTED, *path]):
        if not 0 <= row < len(parents) or parents[row] != parent:
            raise ValueError("the rows to keep must be a path from the committed ones")


def check_length(length: int, committed: int) -> None:
    if not 0 <= length <= committed:
        raise ValueError("the length must be at most the cache's")
