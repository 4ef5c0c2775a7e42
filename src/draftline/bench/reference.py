"""The target's own scores along a given answer, from a fresh cache and with no verifier."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from draftline.backends.model import Model, SequenceInput, prefill
from draftline.engine.hidden_states import HiddenStateCache, hidden_layers_of
from draftline.engine.request import Request
from draftline.sampling.arrays import to_host
from draftline.sampling.logits_processors import Scores
from draftline.spec_decode.drafters.self_speculative import SharingContext
from draftline.spec_decode.guard import GuardedSession
from draftline.spec_decode.protocol import Drafter, Pick

_STRIDE = 8  # tokens; a head's guesses mean little further from the target's last state


class Position(NamedTuple):
    token: int
    scores: Scores
    proposals: list[list[Pick] | Scores]
    """What each drafter makes of the same text."""


def along(
    target: Model, request: Request, answer: Sequence[int], drafters: Sequence[Drafter] = ()
) -> Iterator[Position]:
    """Scores are after the rules of `request`, which is used up."""
    layers, cache = hidden_layers_of(drafters, target.info), target.new_cache()
    features, prompt = HiddenStateCache(list(layers), target.info.hidden_size), request.prompt

    def read(tokens: Sequence[int]) -> Scores:
        cache.keep([])
        rows = SequenceInput.chain(cache, tokens, range(len(tokens)))
        (output,) = target.forward([rows], [*layers.values()])
        cache.keep(range(len(tokens)))
        if layers:
            features.extend(output.hidden)
        return to_host(output.logits)

    def ruled(logits: Scores) -> Scores:
        return request.rules.apply(to_host(logits)[None], [()])

    states = prefill(cache, target, prompt[:-1], [*layers.values()])
    if layers:
        features.extend(states)
    context = SharingContext(
        prompt=prompt,
        prediction=request.prediction,
        vocab_size=target.info.vocab_size,
        hidden_states=features.of_layer,
        cache_salt="reference",
        cache=cache,
    )
    sessions, last = list[GuardedSession](), prompt[-1]
    # As in the engine, drafters start after the first token.
    for block in (
        answer[:1],
        *(answer[at : at + _STRIDE] for at in range(1, len(answer), _STRIDE)),
    ):
        paths = [tuple(block[:depth]) for depth in range(len(block))]
        proposals = [it.propose(paths) for it in sessions]
        rows = read([last, *block[:-1]])
        for token, logits, *guesses in zip(block, rows, *proposals, strict=True):
            yield Position(
                token, ruled(logits), [it if isinstance(it, list) else ruled(it) for it in guesses]
            )
            request.rules.commit(token)
            if request.grammar:
                request.grammar.commit(token)
        sessions, last = sessions or [GuardedSession(it, context) for it in drafters], block[-1]
        for session in sessions:
            session.commit(block)
    for session in sessions:
        session.close()
