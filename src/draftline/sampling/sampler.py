"""One request's sampling state. The target's logits and its drafters' both go through it.

This is the coupled verifier (Daliri et al. 2024): a token is the argmax of the scores plus Gumbel
noise that the drafters see too. It never looks at the draft. Greedy decoding is the case with no
noise. The loops are in `csrc/step/sampler.cpp`.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from draftline._loops import DraftTree
from draftline._loops import Sampler as NativeSampler
from draftline.sampling.grammar import Grammar
from draftline.sampling.logits import Array, Rows, to_host
from draftline.sampling.params import SamplingParams


class Sampler:
    def __init__(
        self,
        params: SamplingParams,
        vocab_size: int,
        *,
        seed: int | None = None,
        choice: int = 0,
        grammar: Grammar | None = None,
        eos_ids: Sequence[int] = (),
        penalised: Sequence[int] = (),
        suppressed: Iterable[int] = (),
    ) -> None:
        """With no `seed` there is no noise. `penalised` is the prompt's sorted set of tokens."""
        self.params, self.grammar = params, grammar
        self.native = NativeSampler(
            params,
            vocab_size,
            None if seed is None else seed % 2**64,
            choice,
            eos_ids,
            penalised,
            [*(params.logit_bias or {}).items(), *((token, -math.inf) for token in suppressed)],
            grammar.allowed if grammar else None,
        )

    def sample(self, logits: Array, row: int) -> int:
        """Returns the next token, or -1 if that row of the target's logits is not finite."""
        if not isinstance(logits, (tuple, np.ndarray)):
            logits, row = to_host(logits[row : row + 1]), 0
        token = self._decide(logits, row)
        if self.grammar:
            self.grammar.check()
        return token

    def propose(
        self, tree: DraftTree, source: int, nodes: Sequence[int], rows: Rows, trust: float = 1
    ) -> None:
        """Adds a drafter's likeliest tokens under each node, from its logits there. Their
        probabilities are multiplied by `trust`."""
        tree.propose_logits(source, nodes, rows, trust)

    def commit(self, token: int) -> None:
        self.native.commit(token)
        if self.grammar:
            self.grammar.commit(token)

    def distribution(self, rows: Rows, row: int, path: Sequence[int] = ()) -> NDArray[np.float64]:
        """Returns each token's probability after a drafted path, or none for a bad row."""
        return np.frombuffer(self.native.distribution(rows, row, path))

    def _decide(self, logits: Rows, row: int) -> int:
        return self.native.sample(logits, row)
