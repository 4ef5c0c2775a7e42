"""The target's own scores along a given answer, from a fresh cache and with no verifier."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from draftline.backends.model import Model, SequenceInput, prefill
from draftline.engine.hidden_states import HiddenStateCache, hidden_layers_of
from draftline.engine.request import Request
from draftline.sampling.arrays import to_host
from draftline.sampling.logits_processors import Scores
from draftline.spec_decode.base import BaseDrafter, EngineContext
from draftline.spec_decode.guard import GuardedSession
from draftline.spec_decode.protocol import Pick

_STRIDE = 8  # tokens; a head's guesses mean little further from the target's last state


class Position(NamedTuple):
    token: int
    scores: Scores
    proposals: list[list[Pick] | Scores]
    """What each drafter makes of the same text."""


def along(
    target: Model, request: Request, answer: Sequence[int], drafters: Sequence[BaseDrafter] = ()
) -> Iterator[Position]:
    """Scores are after the logits processors of `request`, which is used up."""
    layers, cache = hidden_layers_of(drafters, target.info), target.new_cache()
    hidden_states, prompt = HiddenStateCache(list(layers), target.info.hidden_size), request.prompt

    def forward(tokens: Sequence[int]) -> Scores:
        cache.keep([])
        seq = SequenceInput.chain(cache, tokens, range(len(tokens)))
        (output,) = target.forward([seq], [*layers.values()])
        cache.keep(range(len(tokens)))
        if layers:
            hidden_states.extend(output.hidden)
        return to_host(output.logits)

    def processed(logits: Scores) -> Scores:
        return request.sampler.processors.apply(to_host(logits)[None], [()])

    states = prefill(cache, target, prompt[:-1], [*layers.values()])
    if layers:
        hidden_states.extend(states)
    context = EngineContext(
        prompt=prompt,
        prediction=request.prediction,
        vocab_size=target.info.vocab_size,
        hidden_states=hidden_states.of_layer,
        cache_salt="reference",
        target_cache=cache,
        messages=request.messages,
    )
    sessions, last = list[GuardedSession](), prompt[-1]
    # As in the engine, drafters start after the first token.
    for block in (
        answer[:1],
        *(answer[at : at + _STRIDE] for at in range(1, len(answer), _STRIDE)),
    ):
        paths = [tuple(block[:depth]) for depth in range(len(block))]
        proposals = [session.propose(paths) for session in sessions]
        logits_rows = forward([last, *block[:-1]])
        for token, logits, *guesses in zip(block, logits_rows, *proposals, strict=True):
            yield Position(
                token,
                processed(logits),
                [guess if isinstance(guess, list) else processed(guess) for guess in guesses],
            )
            request.sampler.commit(token)
        sessions, last = (
            sessions or [GuardedSession(drafter, context) for drafter in drafters],
            block[-1],
        )
        for session in sessions:
            session.observe(block)
    for session in sessions:
        session.close()
