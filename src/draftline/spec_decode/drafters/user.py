"""Adapts a user's drafter, which need have only the methods of the public protocol."""

import pkgutil
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from draftline.errors import UsageError, one_line
from draftline.spec_decode.base import BaseDrafter, BaseSession, EngineContext
from draftline.spec_decode.protocol import DraftContext, Drafter, DraftSession, Path, Proposal


def instantiate(path: str) -> object:
    """From `module:Class`."""
    try:
        return pkgutil.resolve_name(path)()
    except Exception as error:  # it runs the user's own code
        raise UsageError(
            f"cannot make the drafter {path} ({type(error).__name__}: {one_line(error)}); name a "
            "class that can be imported and takes no arguments, as module:Class"
        ) from error


def adapt(drafter: Any) -> BaseDrafter:
    """One that is written on the base is taken as it is."""
    if isinstance(drafter, BaseDrafter):
        return drafter
    if isinstance(drafter, type):
        raise UsageError(f"the draft {drafter.__name__} is a class; pass an instance of it")
    if not callable(getattr(drafter, "start", None)):
        raise UsageError(
            "a draft must be auto, lookup, skip, exit:N, self:int4, a model, a head, or a "
            f"Drafter with a start() method, not {drafter!r:.60}"
        )
    return UserDrafter(drafter)


class UserDrafter(BaseDrafter):
    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self.name = str(getattr(drafter, "name", type(drafter).__name__))
        self.revision = getattr(drafter, "revision", None)
        self.hidden_layers = getattr(drafter, "hidden_layers", ())

    def start(self, context: EngineContext) -> "UserSession":
        # The engine's own context holds the target's cache, through which the output could change.
        public = {field.name: getattr(context, field.name) for field in fields(DraftContext)}
        session: DraftSession | None = self._drafter.start(DraftContext(**public))
        if session is None:
            raise TypeError("start() must return an object with propose() and commit()")
        return UserSession(session)

    def clear_cache(self) -> None:
        if clear_cache := getattr(self._drafter, "clear_cache", None):
            clear_cache()


class UserSession(BaseSession):
    def __init__(self, session: DraftSession) -> None:
        self._session = session

    @property
    def backlog(self) -> int:
        return min(max(int(getattr(self._session, "backlog", 0)), 0), 2**30)

    def propose(self, paths: Sequence[Path]) -> Sequence[Proposal]:
        return self._session.propose(tuple(paths))

    def observe(self, tokens: Sequence[int]) -> None:
        self._session.commit(tuple(tokens))

    def close(self) -> None:
        if close := getattr(self._session, "close", None):
            close()
