"""A drafter that proposes nothing. It hands its owner the target's hidden states and KV cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from draftline.sampling.logits import Array
from draftline.spec_decode.base import BaseDrafter, BaseSession, SessionContext

Callback = Callable[[list[int], SessionContext], None]


class Recorder(BaseDrafter):
    name = "recorder"

    def __init__(self, hidden_layers: Sequence[int], callback: Callback) -> None:
        """`callback` gets the prompt and the answer so far when a request ends or is preempted.
        Drafters start after the first token, so it is never called for an answer of one."""
        self.hidden_layers, self._callback = hidden_layers, callback

    def start(self, context: SessionContext) -> "_RecorderSession":
        return _RecorderSession(self._callback, context, list(context.prompt))


@dataclass
class _RecorderSession(BaseSession):
    callback: Callback
    context: SessionContext
    tokens: list[int]

    def observe(self, tokens: Sequence[int], logits: Array | None) -> None:
        self.tokens += tokens

    def close(self) -> None:
        if self.context.target_cache.length == len(self.tokens) - 1:  # else a step was interrupted
            self.callback(self.tokens, self.context)
