"""Adapts a user's drafter, which need have only the methods of the public protocol."""

import ast
import operator
import pkgutil
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from draftline.backends.model import States
from draftline.errors import UsageError, one_line
from draftline.sampling.logits import Array, draft_rows, is_tensor
from draftline.spec_decode.base import BaseDrafter, BaseSession, HiddenStates, Nodes, SessionContext
from draftline.spec_decode.protocol import DraftContext, Drafter, DraftSession, DraftTokenizer


def instantiate(description: str) -> object:
    """Makes a drafter from `module:Class` or `module:Class(arguments)`."""
    path, _, rest = description.partition("(")
    try:
        call = ast.parse(f"make({rest or ')'}", mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            raise ValueError
        arguments = [*map(ast.literal_eval, call.args)]
        keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, TypeError):
        raise UsageError(
            f"cannot read the arguments of the drafter {path}; write them as Python literals, as "
            "in module:Class(order=3, name='text')"
        ) from None
    try:
        return pkgutil.resolve_name(path)(*arguments, **keywords)
    except Exception as error:  # it runs the user's own code
        raise UsageError(
            f"cannot make the drafter {path} ({type(error).__name__}: {one_line(error)}); name a "
            "class that can be imported, as module:Class or module:Class(order=3)"
        ) from error


def adapt(drafter: Any, tokenizer: DraftTokenizer) -> BaseDrafter:
    """A drafter that is written on the base is taken as it is."""
    if isinstance(drafter, BaseDrafter):
        return drafter
    if isinstance(drafter, type):
        raise UsageError(f"the draft {drafter.__name__} is a class; pass an instance of it")
    if not callable(getattr(drafter, "start", None)):
        raise UsageError(
            "a draft must be auto, lookup, skip, exit:N, self:int4, a model, a head, or a "
            f"Drafter with a start() method, not {drafter!r:.60}"
        )
    return UserDrafter(drafter, tokenizer)


class UserDrafter(BaseDrafter):
    def __init__(self, drafter: Drafter, tokenizer: DraftTokenizer) -> None:
        self._drafter, self._tokenizer = drafter, tokenizer
        self.name = str(getattr(drafter, "name", type(drafter).__name__))
        self.revision = getattr(drafter, "revision", None)
        self.hidden_layers = getattr(drafter, "hidden_layers", ())

    def start(self, context: SessionContext) -> "UserSession":
        # The engine's own context holds the target's cache, through which the output could change.
        public = DraftContext(
            prompt=context.prompt,
            prediction=tuple(context.prediction.tolist()),
            vocab_size=context.vocab_size,
            tokenizer=self._tokenizer,
            hidden_states=_JoinedStates(context.hidden_states),
            cache_salt=context.cache_salt,
        )
        session: DraftSession | None = self._drafter.start(public)
        if session is None:
            raise TypeError("start() must return an object with propose() and commit()")
        return UserSession(session, context)

    def clear_cache(self) -> None:
        if clear_cache := getattr(self._drafter, "clear_cache", None):
            clear_cache()


class _JoinedStates:
    """Gives a layer's states as one array. Each call copies only the rows that are new."""

    def __init__(self, rows: HiddenStates) -> None:
        self._rows, self._buffers = rows, dict[int, tuple[States, int]]()

    def __call__(self, layer: int) -> States:
        buffer, length = self._buffers.get(layer) or (self._rows(layer, 0, 0), 0)
        new = self._rows(layer, length)
        if (end := length + len(new)) > len(buffer):
            old, buffer = buffer[:length], np.empty((2 * end, new.shape[1]), np.float32)
            buffer[:length] = old
        buffer[length:end], self._buffers[layer] = new, (buffer, end)
        view = buffer[:end]
        view.flags.writeable = False
        return view


class UserSession(BaseSession):
    def __init__(self, session: DraftSession, context: SessionContext) -> None:
        super().__init__(context)
        self._session, self._vocabulary = session, range(context.vocab_size)

    @property
    def backlog(self) -> int:
        return min(max(int(getattr(self._session, "backlog", 0)), 0), 2**30)

    def propose(self, nodes: Nodes) -> None:
        paths = tuple(map(self._tree.path, nodes))
        proposals = list(islice(self._session.propose(paths), len(paths) + 1))
        if len(proposals) != len(paths):
            raise ValueError("propose() must return one proposal for each path")
        for node, proposal in zip(nodes, proposals, strict=True):
            if isinstance(proposal, list | tuple):
                picks = [(operator.index(token), float(share)) for token, share in proposal]
                picks = [pick for pick in picks if pick[0] in self._vocabulary]
                self._tree.propose(self._source, node, picks)
            else:
                self._sampler.propose(self._tree, self._source, [node], draft_rows(_row(proposal)))

    def observe(self, tokens: Sequence[int], logits: Array | None) -> None:
        self._session.commit(tuple(tokens))

    def close(self) -> None:
        if close := getattr(self._session, "close", None):
            close()


def _row(logits: Array) -> Array:
    logits = logits.detach().float() if is_tensor(logits) else np.array(logits, np.float32)
    if logits.ndim != 1:
        raise ValueError("a proposal must be a list of picks or one row of logits")
    return logits[None]
