"""Writes one JSON line for each step: the draft trees, what was accepted, and the times."""

import json
import os
from collections.abc import Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Literal, TextIO
from weakref import WeakKeyDictionary

from draftline.engine.request import Request
from draftline.engine.results import Chunk
from draftline.engine.sequence import ScheduledSequence
from draftline.errors import UsageError
from draftline.logger import log
from draftline.storage import make_private, writing

FORMAT_VERSION = 1

_OPENING = b'{"format_version": 1, "step": '


class Trace:
    def __init__(self, path: Path) -> None:
        """It replaces an earlier trace, and no other file."""
        with writing(path):
            if path.is_file():
                with path.open("rb") as file:
                    if file.read(len(_OPENING)) not in (b"", _OPENING):
                        raise UsageError(f"{path} exists and is not a trace; name another file")
            self._open(path, "w").close()
            if path.is_file():
                make_private(path)
        self._path: Path | None = path
        self._steps, self._next_request = count(), count()
        self._requests: WeakKeyDictionary[Request, int] = WeakKeyDictionary()

    def record(
        self, batch: Sequence[ScheduledSequence], seconds: float, draft: float, target: float
    ) -> None:
        if self._path is None:
            return
        line = {"format_version": FORMAT_VERSION, "step": next(self._steps), "seconds": seconds}
        line |= {"draft_seconds": draft, "target_seconds": target}
        text = json.dumps(line | {"sequences": list(map(self._sequence, batch))})
        try:
            with self._open(self._path, "a") as file:
                file.write(text + "\n")
        except OSError as error:
            log.warning("cannot write %s (%s); the trace ends here", self._path, error.strerror)
            self._path = None

    @staticmethod
    def _open(path: Path, mode: Literal["w", "a"]) -> TextIO:
        """A trace holds the answers' tokens, so it is for its owner alone."""
        return open(path, mode, encoding="utf-8", newline="\n", opener=partial(os.open, mode=0o600))

    def _sequence(self, item: ScheduledSequence) -> dict[str, Any]:
        request = item.sequence.request
        if request not in self._requests:
            self._requests[request] = next(self._next_request)
        committed = item.result.token_ids if isinstance(item.result, Chunk) else []
        return {
            "request": self._requests[request],
            "prefill_tokens": len(item.prefill),
            "tree": _nodes(item, tuple(committed)),
            "committed": committed,
        }


def _nodes(item: ScheduledSequence, committed: tuple[int, ...]) -> list[dict[str, Any]]:
    """The drafted tokens. A parent of -1 is the last committed token."""
    paths, nodes = [tuple[int, ...]()], []
    for token, parent, _, drafter, probability in [*zip(*item.draft or (), strict=True)][1:]:
        paths.append(path := (*paths[parent], token))
        nodes.append(
            {
                "token": token,
                "parent": parent - 1,
                "drafter": drafter,
                "probability": probability,
                "accepted": committed[: len(path)] == path,
            }
        )
    return nodes
