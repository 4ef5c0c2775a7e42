"""One request's sampling state. The target's tokens and its drafts' both go through it."""

from collections.abc import Sequence

from draftline.sampling.arrays import Array
from draftline.sampling.grammar import Grammar
from draftline.sampling.logits_processors import LogitsProcessors
from draftline.sampling.params import SamplingParams
from draftline.sampling.verifiers import Verifier


class Sampler:
    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int] | Array,
        verifier: Verifier,
        grammar: Grammar | None = None,
        eos_ids: Sequence[int] = (),
    ) -> None:
        self.params, self.verifier, self.grammar = params, verifier, grammar
        self.processors = LogitsProcessors(
            params, prompt, grammar.allowed if grammar else None, eos_ids
        )
        self.generated = 0

    def positions(self, paths: Sequence[Sequence[int]]) -> list[int]:
        """In the answer, of the token after each drafted path. Seeded noise is keyed by these."""
        return [self.generated + len(path) for path in paths]

    def commit(self, token: int) -> None:
        self.generated += 1
        self.processors.commit(token)
        if self.grammar:
            self.grammar.commit(token)
