"""What the engine holds for a request while it runs, and for its part in one step."""

from dataclasses import dataclass, field

from draftline.backends.model import Cache, ModelInfo, SequenceInput
from draftline.backends.prefix_cache import Prefix
from draftline.engine.hidden_states import HiddenStateCache
from draftline.engine.request import Request
from draftline.engine.results import Chunk
from draftline.sampling.logits import Array
from draftline.spec_decode.base import BaseDrafter
from draftline.spec_decode.speculation import Draft, Speculation

Computed = tuple[Cache, HiddenStateCache]

_PROMPT_TAIL = 16
"""A chat template may render the assistant's header differently on the next turn, so a prompt's
snapshot is this many tokens before its end. Fewer tokens than this are not worth a pass."""


@dataclass(eq=False)
class Sequence:
    """Preemption drops it, and keeps the request."""

    request: Request
    cache: Cache
    hidden_states: HiddenStateCache
    drafters: dict[int, BaseDrafter]
    speculation: Speculation | None = None
    snapshot_lengths: set[int] = field(default_factory=set)

    @property
    def uncomputed(self) -> int:
        """Tokens that are not in the target's cache. It is 1 once prefill is done."""
        return len(self.request.tokens) - self.cache.length

    def plan_snapshots(self, shared: int, multiple: int) -> None:
        """For recurrent layers, where later texts are likely to part from this one: after the
        `shared` tokens that an earlier one had too, and where the prompt ends. Each is
        rounded down to a `multiple`."""
        ends, start = (shared, len(self.request.prompt) - _PROMPT_TAIL), self.cache.length
        lengths = (end - end % multiple for end in ends)
        self.snapshot_lengths = {length for length in lengths if length >= start + _PROMPT_TAIL}
        if start and not self.snapshot_lengths:
            self.cache.snapshot()

    def is_worth_storing(self, new_tokens: int, target: ModelInfo) -> bool:
        """Whether its last step took a snapshot, or with no need of those, ended its prompt."""
        if target.state_bytes:
            return self.cache.length in self.snapshot_lengths
        return self.cache.length - new_tokens < len(self.request.prompt) <= self.cache.length

    def prefix(self) -> Prefix[Computed]:
        request, computed = self.request, (self.cache, self.hidden_states)
        salt, tokens = request.params.cache_salt, request.tokens[: self.cache.length]
        return Prefix.of(salt, request.history, len(request.prompt), tokens, computed)


class ScheduledSequence:
    """A chain of prefill tokens, or a draft. A chain that reaches the end of the text has both,
    and its draft is the root alone."""

    draft: Draft | None = None
    scored = range(0)
    """The prefill tokens whose logits give the prompt's logprobs."""
    logits: Array = None
    result: Chunk | Exception | None = None

    def __init__(self, sequence: Sequence, count: int) -> None:
        """It takes the next `count` of the uncomputed tokens, or those up to the next snapshot."""
        tokens, first = sequence.request.tokens, sequence.cache.length
        end = first + count
        for length in sequence.snapshot_lengths:
            end = min(end, length) if length > first else end
        self.sequence, self.prefill = sequence, tokens[first : min(end, len(tokens) - 1)]
        if end >= len(tokens):
            self.draft = Draft(tokens[-1:])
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
