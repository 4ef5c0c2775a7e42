"""Asks one drafter about paths, outside the engine."""

import numpy as np

from draftline.bench.reference import DrafterProbe
from draftline.spec_decode.base import SessionContext
from support.tiny import VOCAB


class Probe(DrafterProbe):
    def __init__(self, drafter, prompt, prediction=(), hidden_states=None, **context):
        def rows(layer, start=0, stop=None):
            return hidden_states(layer)[start:stop]

        unused = dict.fromkeys(["target_cache", "sampler", "tree"])
        context = unused | {"vocab_size": VOCAB, "hidden_states": rows} | context
        prediction = np.array([*prediction], np.int32)
        super().__init__(
            [drafter], SessionContext(prompt=tuple(prompt), prediction=prediction, **context)
        )

    def logits(self, paths):
        return [proposal.logits[0] for (proposal,) in self.proposals(paths)]

    def guesses(self, path=()):
        """Each token's confidence, best first."""
        ((proposal,),) = self.proposals([path])
        assert self.speculation.sessions, "the drafter failed"
        odds = {token: np.exp(log_odds) for token, log_odds in proposal.picks}
        return {token: value / (1 + sum(odds.values())) for token, value in odds.items()}

    def best(self, path=()):
        return next(iter(self.guesses(path)), None)
