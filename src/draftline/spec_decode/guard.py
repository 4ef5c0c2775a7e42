"""Stands between the engine and a drafter, so that no failure or nonsense gets past."""

import operator
import traceback
from collections.abc import Sequence
from itertools import islice
from typing import TypeAlias

import numpy as np

from draftline.errors import one_line
from draftline.logger import log
from draftline.sampling.arrays import Array, is_tensor, library_of
from draftline.spec_decode.base import BaseDrafter, BaseSession, EarlyStates, EngineContext
from draftline.spec_decode.protocol import Path, Pick

Checked: TypeAlias = list[Pick] | Array
"""Picks within the vocabulary, or finite logits of its length."""

_LOGIT_LIMIT = 1e20  # leaves the logits processors room in a float32


class GuardedSession:
    """After a failure the request goes on without this drafter."""

    def __init__(self, drafter: BaseDrafter, context: EngineContext) -> None:
        self.drafter, self._vocab_size = drafter, context.vocab_size
        self.session: BaseSession | None = None
        with self:
            self.session = drafter.start(context)

    def __enter__(self) -> None:
        """Calls into the drafter are made `with self`."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self.fail(error)
        return isinstance(error, Exception)

    def fail(self, error: Exception) -> None:
        cause = f"{type(error).__name__}: {one_line(error)}"
        log.warning("the drafter %s failed (%s); going on without it", self.drafter.name, cause)
        log.debug("its traceback:", exc_info=error)
        self.drafter.failure = "".join(traceback.format_exception(error))
        self.close()

    @property
    def failed(self) -> bool:
        return self.session is None

    @property
    def backlog(self) -> int:
        if self.session is not None:
            with self:
                return self.session.backlog
        return 0

    @property
    def early_states(self) -> EarlyStates | None:
        return self.session.early_states if self.session else None

    def propose(self, paths: Sequence[Path]) -> list[Checked]:
        if self.session is not None:
            with self:
                proposals = self.session.propose(paths)
                checked = list(map(self._check, islice(proposals, len(paths) + 1)))
                if len(checked) == len(paths):
                    return checked
                raise ValueError("propose() must return one proposal for each path")
        return [[] for _ in paths]

    def observe_logits(self, paths: Sequence[Path], logits: Array) -> None:
        if self.session is not None:
            with self:
                self.session.observe_logits(paths, logits)

    def observe(self, tokens: Sequence[int]) -> None:
        if self.session is not None:
            with self:
                self.session.observe(tokens)

    def close(self) -> None:
        session, self.session = self.session, None
        if session is not None:
            with self:
                session.close()

    def _check(self, proposal: object) -> Checked:
        if isinstance(proposal, list | tuple):
            picks = [
                Pick(operator.index(token), float(confidence)) for token, confidence in proposal
            ]
            return [
                Pick(token, min(confidence, 1))
                for token, confidence in picks
                if 0 <= token < self._vocab_size and confidence > 0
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


def prepare_together(queries: Sequence[tuple[GuardedSession, Sequence[Path]]]) -> None:
    """`BaseDrafter.prepare` for sessions of one drafter. If it fails, they all do."""
    drafter = queries[0][0].drafter
    try:
        drafter.prepare([(guard.session, paths) for guard, paths in queries if guard.session])
    except Exception as error:
        for guard, _ in queries:
            guard.fail(error)


def _as_floats(logits: Array) -> Array:
    if not is_tensor(logits):
        return np.asarray(logits, np.float32)
    logits = logits.detach().float()
    return logits if logits.is_cuda else logits.cpu()
