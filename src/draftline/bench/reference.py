"""The target's own logits along a given answer, from a fresh cache and with no verifier."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from draftline._loops import Calibration, DraftTree
from draftline.backends.cache.computed import Computed
from draftline.backends.cache.hidden_states import HiddenStateCache
from draftline.backends.cache.prefix_cache import PrefixCache
from draftline.backends.model import Model, SequenceInput, prefill
from draftline.engine.request import Request
from draftline.sampling.logits import Picks, Rows, to_host
from draftline.sampling.params import SamplingParams
from draftline.sampling.sampler import Sampler
from draftline.spec_decode.base import ROOT, BaseDrafter, SessionContext, hidden_layers_of
from draftline.spec_decode.speculation import Speculation, ask

_STRIDE = 8  # tokens; a head's guesses mean little further from the target's last state


class Proposal(NamedTuple):
    """What a drafter makes of one position."""

    picks: Picks
    """Its tokens, with their log-odds."""
    logits: Rows | None
    """The one row that they came from, if there is one."""


class DrafterProbe(Sampler):
    """Asks drafters about given paths. It stands in for their sampler, to see their logits."""

    def __init__(self, drafters: Sequence[BaseDrafter], context: SessionContext) -> None:
        super().__init__(SamplingParams(), context.vocab_size)
        self._tree = DraftTree(self.native, Calibration(), -1)
        self._tree.floor = 2  # so that no drafter goes on to other nodes
        self._logits: dict[tuple[int, int], Rows] = {}
        own_context = replace(context, sampler=self, tree=self._tree)
        self.speculation = Speculation(dict(enumerate(drafters)), own_context)
        self._tree.start(context.prompt[-1], 0, 1 << 20, False)

    def propose(
        self, tree: DraftTree, source: int, nodes: Sequence[int], rows: Rows, trust: float = 1
    ) -> None:
        logits = rows[0] if isinstance(rows, tuple) else rows
        self._logits |= {(source, node): logits[row : row + 1] for row, node in enumerate(nodes)}
        super().propose(tree, source, nodes, rows, trust)

    def proposals(self, paths: Sequence[Sequence[int]]) -> list[list[Proposal]]:
        """Returns each drafter's proposal after each path."""
        nodes = [reduce(self._tree.add, path, ROOT) for path in paths]
        for source in [*self.speculation.sessions]:
            ask(source, [(self.speculation, nodes)])
        return [
            [
                Proposal(self._tree.picks(source, node), self._logits.get((source, node)))
                for source in self.speculation.drafters
            ]
            for node in nodes
        ]

    def observe(self, tokens: Sequence[int]) -> None:
        self.speculation.observe(tokens, None)
        self._tree.start(tokens[-1], 0, 1 << 20, False)
        self._logits = {}


class Position(NamedTuple):
    token: int
    logits: Rows
    proposals: list[Proposal]


def along(
    target: Model, request: Request, answer: Sequence[int], drafters: Sequence[BaseDrafter] = ()
) -> Iterator[Position]:
    """At each position, the sampler of `request` has been given the tokens before it."""
    layers, cache = hidden_layers_of(drafters, target.info), target.new_cache()
    hidden_states, prompt = HiddenStateCache(list(layers), target.info.hidden_size), request.prompt
    states = prefill(cache, target, prompt[:-1], [*layers.values()])
    if layers:
        hidden_states.extend(states)
    tree = DraftTree(request.sampler.native, Calibration(), -1)
    context = request.session_context(
        tree, Computed(cache, hidden_states), PrefixCache(), target.info
    )
    probe, last = DrafterProbe([], context), prompt[-1]
    for start in (0, *range(1, len(answer), _STRIDE)):
        tokens = answer[start : start + _STRIDE] if start else answer[:1]
        proposals = probe.proposals([tokens[:depth] for depth in range(len(tokens))])
        cache.keep([])
        seq = SequenceInput.chain(cache, [last, *tokens[:-1]], range(len(tokens)))
        (output,) = target.forward([seq], [*layers.values()])
        cache.keep(range(len(tokens)))
        if layers:
            hidden_states.extend(output.hidden)
        for token, row, guesses in zip(tokens, to_host(output.logits), proposals, strict=True):
            yield Position(token, row[None], guesses)
            request.sampler.commit(token)
        if not start:  # as in the engine, drafters start after the first token
            probe = DrafterProbe(drafters, replace(context, cache_salt="reference"))
        probe.observe(tokens)
        last = tokens[-1]
    probe.speculation.close()
