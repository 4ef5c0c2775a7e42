"""Acquires, commits and releases all that the target keeps for a sequence.

Windows and recurrent layers cannot go back. So a sequence leaves snapshots, which are forks of its
caches, in the prefix cache wherever a later prompt is likely to part from its text.
"""

from collections.abc import Iterable

from draftline.backends.cache.computed import Computed
from draftline.backends.cache.hashed_text import whole_pages
from draftline.backends.cache.hidden_states import HiddenStateCache
from draftline.backends.cache.prefix_cache import TARGET, Prefix, PrefixCache, PrefixStore
from draftline.backends.model import Model, States
from draftline.engine.request import Request
from draftline.engine.sequence import Sequence
from draftline.spec_decode.base import BaseDrafter, hidden_layers_of

_SNAPSHOT_SPACING = 16  # tokens; fewer cost less to prefill again than a snapshot does to keep


class CacheManager:
    def __init__(self, target: Model, drafters: list[BaseDrafter]) -> None:
        self._target, self._drafters, self.prefixes = target, drafters, PrefixCache()
        layers = hidden_layers_of(drafters, target.info)
        self.hidden_layers = [*layers.values()]
        """Those that each of the target's passes must give."""
        keeps_all = any(drafter.hidden_layers and drafter.reads_all_states for drafter in drafters)
        self._no_states = HiddenStateCache([*layers], target.info.hidden_size, keeps_all=keeps_all)
        self._needs_snapshots = target.info.needs_snapshots

    def keep_on_disk(self, store: PrefixStore) -> None:
        self.prefixes.store = store
        store.add(TARGET, [self._target], self.hidden_layers if self._no_states.keeps_all else ())
        for drafter in self._drafters:
            if drafter.stored_model:
                store.add(drafter, [drafter.stored_model, self._target], drafter.hidden_layers)

    @property
    def used_bytes(self) -> int:
        drafts = sum(drafter.kv_bytes for drafter in self._drafters)
        return self._target.kv_bytes + self._no_states.bytes_of_all_forks + drafts

    def bytes_for(self, tokens: int) -> int:
        """The most that a sequence of so many tokens holds, without its drafters' own caches."""
        return self._target.info.kv_bytes_for(tokens) + self._no_states.bytes_for(tokens)

    def acquire(self, request: Request, running: Iterable[Sequence]) -> Sequence:
        """Starts from the longest prefix that is cached, or that is in one of `running`."""
        # The choices of one request share their prompt, so the furthest of them stands for all.
        by_length = sorted(running, key=lambda seq: seq.cache.length)
        furthest = {id(seq.request.prompt): seq for seq in by_length}.values()
        computed, seen = self.prefixes.restore(
            TARGET,
            request.requester,
            request.text,
            Computed(self._target.new_cache(), self._no_states.fork(0)),
            self._most_to_reuse(request),
            map(_prefix_of, furthest),
        )
        seq = Sequence(request, computed)
        if self._needs_snapshots and request.requester.leaves_prefixes:
            self._plan_snapshots(seq, seen)
        return seq

    def commit(self, seq: Sequence, kept: list[int], hidden: States) -> None:
        """Keeps a path of the pending tokens. `hidden` has the states of them all."""
        cache, request = seq.cache, seq.request
        if self.hidden_layers:
            seq.computed.hidden_states.extend(hidden[:, kept])
        start = cache.length
        cache.keep(kept)
        if self._needs_snapshots:
            while seq.snapshot_lengths and seq.snapshot_lengths[0] <= cache.length:
                snapshot = self._snapshot(seq, seq.snapshot_lengths.pop(0))
                self._save(request, snapshot, snapshot.length)
            if self.prefixes.store and whole_pages(cache.length) > start:
                seq.at_last_page = seq.computed.fork(whole_pages(cache.length))
            # A template that shows reasoning again may spell what follows it differently.
            was_reasoning, seq.is_reasoning = seq.is_reasoning, request.output.is_reasoning
            if was_reasoning and not seq.is_reasoning and start >= len(request.prompt):
                self._snapshot(seq, start)
        elif start < len(request.prompt) <= cache.length:
            self._save(request, seq.computed, len(request.prompt))

    def release(self, seq: Sequence) -> None:
        seq.cache.truncate(seq.cache.length)
        if seq.at_last_page:
            self._put(seq.request, seq.at_last_page)
        self._put(seq.request, seq.computed)

    def _most_to_reuse(self, request: Request) -> int:
        """The last token is computed for its logits, which only a guess does not need."""
        if request.unscored:
            return request.unscored.start
        # A request that resumes drafts at once, from a hidden state that no prefix may have kept.
        lacks_state = request.generated and self.hidden_layers and not self._no_states.keeps_all
        return len(request.tokens) - (0 if request.requester.is_guess else 2 if lacks_state else 1)

    def _plan_snapshots(self, seq: Sequence, seen: int) -> None:
        """`seen` tokens were in an earlier text too, so a later one may well part there again."""
        request, store = seq.request, self.prefixes.store
        if request.requester.is_guess:
            return
        start = last = seq.cache.length
        wanted = (
            min(end, len(request.prompt) - 1) for end in (whole_pages(seen), *request.partings)
        )
        for length in sorted({*(map(whole_pages, wanted) if store else wanted)} - {0}):
            if length < start:  # an earlier request may have taken it, and it is still needed
                if entry := self.prefixes.find(TARGET, request.requester, request.text, length)[0]:
                    self._save(request, entry.state, length)
            elif length == start:  # the prefix may have been a running sequence's
                self._save(request, self._snapshot(seq, length), length)
            elif store or length >= last + _SNAPSHOT_SPACING:
                seq.snapshot_lengths.append(last := length)
        # A recurrent state is smallest at the end of a pass. A window's size is the same anywhere.
        seq.pass_ends = seq.snapshot_lengths if self._target.info.state_bytes else ()

    def _snapshot(self, seq: Sequence, length: int) -> Computed:
        self._put(seq.request, snapshot := seq.computed.fork(length))
        return snapshot

    def _put(self, request: Request, computed: Computed) -> None:
        self.prefixes.put(TARGET, request.requester, request.text, len(request.prompt), computed)

    def _save(self, request: Request, computed: Computed, limit: int) -> None:
        """A guess may hold a line that was typed and never sent, so it stays off the disk."""
        if self.prefixes.store and not request.requester.is_guess:
            self.prefixes.store.save(TARGET, request.text, limit, computed)


def _prefix_of(seq: Sequence) -> Prefix:
    request = seq.request
    return Prefix.of(TARGET, request.requester, request.text, len(request.prompt), seq.computed)
