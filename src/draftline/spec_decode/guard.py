"""Stands between the engine and a drafter, so that no failure or nonsense gets past."""

import operator
from collections.abc import Sequence
from itertools import islice
from typing import TypeAlias

import numpy as np

from draftline.errors import one_line
from draftline.logger import log
from draftline.sampling.arrays import Array, is_tensor, library_of
from draftline.spec_decode.drafters.network import NetworkSession
from draftline.spec_decode.protocol import DraftContext, Drafter, DraftSession, Path, Pick

Checked: TypeAlias = list[Pick] | Array
"""Picks within the vocabulary, or finite logits of its length."""

_LOGIT_LIMIT = 1e20  # leaves the logit rules room in a float32


def name_of(drafter: Drafter) -> str:
    return str(getattr(drafter, "name", type(drafter).__name__))


class GuardedSession:
    """After a failure the request goes on without this drafter."""

    def __init__(self, drafter: Drafter, context: DraftContext) -> None:
        self.name, self._vocab_size = name_of(drafter), context.vocab_size
        self._session: DraftSession | None = None
        with self:
            self._session = drafter.start(context)
            if self._session is None:
                raise TypeError("start() must return an object with propose() and commit()")

    def __enter__(self) -> None:
        """Calls into the drafter are made `with self`."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        cause = f"{type(error).__name__}: {one_line(error)}"
        log.warning("the drafter %s failed (%s); going on without it", self.name, cause)
        log.debug("its traceback:", exc_info=error)
        self.close()
        return True

    @property
    def failed(self) -> bool:
        return self._session is None

    @property
    def backlog(self) -> int:
        with self:
            return min(max(int(getattr(self._session, "backlog", 0)), 0), 2**30)
        return 0

    @property
    def batches(self) -> bool:
        """Whether `prepare` does the work of `propose` for many requests in one pass."""
        return isinstance(self._session, NetworkSession)

    @staticmethod
    def prepare(asks: Sequence[tuple["GuardedSession", Sequence[Path]]]) -> None:
        inner = [(it._session, paths) for it, paths in asks]
        try:
            NetworkSession.read_together(
                [(it, paths) for it, paths in inner if isinstance(it, NetworkSession)]
            )
        except Exception as error:
            for session, _ in asks:
                session.__exit__(None, error, None)

    def propose(self, paths: Sequence[Path]) -> list[Checked]:
        if self._session is not None:
            with self:
                proposals = self._session.propose(tuple(paths))
                checked = [self._check(it) for it in islice(proposals, len(paths) + 1)]
                if len(checked) == len(paths):
                    return checked
                raise ValueError("propose() must return one proposal for each path")
        return [[] for _ in paths]

    def commit(self, tokens: Sequence[int]) -> None:
        if self._session is not None:
            with self:
                self._session.commit(tuple(tokens))

    def close(self) -> None:
        session, self._session = self._session, None
        with self:
            if close := getattr(session, "close", None):
                close()

    def _check(self, proposal: object) -> Checked:
        if isinstance(proposal, list | tuple):
            picks = [Pick(operator.index(token), float(chance)) for token, chance in proposal]
            return [
                Pick(token, min(chance, 1))
                for token, chance in picks
                if 0 <= token < self._vocab_size and chance > 0
            ]
        logits = _as_floats(proposal)
        if logits.ndim != 1:
            raise ValueError("a proposal must be a list of picks or one row of logits")
        if (missing := self._vocab_size - len(logits)) > 0:
            xp = library_of(logits)
            padding = xp.full((missing,), -_LOGIT_LIMIT, dtype=xp.float32, device=logits.device)
            logits = xp.concatenate([logits, padding])
        logits = logits[: self._vocab_size]
        if is_tensor(logits):  # mended unseen, since a look would wait for the device
            return logits.nan_to_num(-_LOGIT_LIMIT).clamp(-_LOGIT_LIMIT, _LOGIT_LIMIT)
        if not abs(logits.max()) < _LOGIT_LIMIT:
            return []
        return logits if logits.min() > -_LOGIT_LIMIT else np.maximum(logits, -_LOGIT_LIMIT)


def _as_floats(logits: Array) -> Array:
    if not is_tensor(logits):
        return np.asarray(logits, np.float32)
    logits = logits.detach().float()
    return logits if logits.is_cuda else logits.cpu()
