"""A drafter that guesses nothing. It lets its owner keep what the target worked out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from draftline.spec_decode.drafters.self_speculative import SharingContext
from draftline.spec_decode.protocol import DraftContext, Path, Pick

Hearer = Callable[[list[int], SharingContext], None]


@dataclass(eq=False)
class Watcher:
    hidden_layers: Sequence[int]
    hear: Hearer
    """Gets the prompt and the answer so far when a request ends or is paused. Drafters start
    after the first token, so it never hears of an answer of one."""

    def start(self, context: DraftContext) -> "_Watch":
        assert isinstance(context, SharingContext)
        return _Watch(self.hear, context, list(context.prompt))


@dataclass
class _Watch:
    hear: Hearer
    context: SharingContext
    tokens: list[int]

    def propose(self, paths: Sequence[Path]) -> list[list[Pick]]:
        return [[] for _ in paths]

    def commit(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens

    def close(self) -> None:
        if self.context.cache.length == len(self.tokens) - 1:  # else a step was interrupted
            self.hear(self.tokens, self.context)
