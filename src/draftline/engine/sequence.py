"""What the engine holds for a request while it runs, and for its part in one step."""

from collections.abc import Iterable

from draftline.backends.cache.computed import Computed
from draftline.backends.model import SequenceInput
from draftline.engine.request import Request
from draftline.engine.results import Chunk
from draftline.sampling.logits import Array
from draftline.spec_decode.base import BaseDrafter
from draftline.spec_decode.speculation import Draft, Speculation


class Sequence:
    """Preemption drops it, and keeps the request."""

    def __init__(self, request: Request, computed: Computed) -> None:
        self.request, self.computed, self.cache = request, computed, computed.cache
        self.drafters: dict[int, BaseDrafter] = {}
        self.speculation: Speculation | None = None
        self.snapshot_lengths: list[int] = []
        """Those still to be taken, in rising order."""
        self.pass_ends: Iterable[int] = ()
        """Lengths that no pass may go across."""
        self.at_last_page: Computed | None = None
        """A snapshot for the disk, in case the next prompt ends before another page does."""
        self.is_reasoning = False

    @property
    def uncomputed(self) -> int:
        """Tokens that are not in the target's cache. It is 1 once prefill is done."""
        return len(self.request.tokens) - self.cache.length


class ScheduledSequence:
    """A chain of prefill tokens, or a draft. A chain that reaches the end of the text has both,
    and its draft is the root alone. A request for no tokens never has a draft."""

    draft: Draft | None = None
    scored = range(0)
    """The prefill tokens whose logits give the prompt's logprobs."""
    logits: Array = None
    result: Chunk | Exception | None = None

    def __init__(self, sequence: Sequence, count: int) -> None:
        """It takes the next `count` of the uncomputed tokens, or those up to a pass's end."""
        tokens, first = sequence.request.tokens, sequence.cache.length
        end = min([first + count, *sequence.pass_ends])
        if end >= len(tokens) and sequence.request.remaining:
            self.draft, end = Draft(tokens[-1:]), len(tokens) - 1
        self.sequence, self.prefill = sequence, tokens[first:end]
        if self.prefill:
            unscored, count = sequence.request.unscored, len(self.prefill)
            self.scored = range(max(unscored.start - first, 0), min(unscored.stop - first, count))

    def model_input(self) -> SequenceInput:
        cache, draft, prefill = self.sequence.cache, self.draft, self.prefill
        if draft is None:
            return SequenceInput.chain(cache, prefill, self.scored)
        if prefill:
            rows = [*self.scored, len(prefill)]
            return SequenceInput.chain(cache, [*prefill, *draft.tokens], rows)
        return SequenceInput(cache, draft.tokens, draft.parents, range(len(draft.tokens)))
