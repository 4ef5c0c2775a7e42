"""What a reply, and the metrics, say about finished answers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from draftline.engine.request import Request
from draftline.engine.results import Stats, total
from draftline.spec_decode.drafters.prediction import PredictionDrafter


@dataclass(frozen=True)
class Report:
    """One answer. It holds no text, and its times are on the wall clock."""

    stats: Stats
    first_token_seconds: float
    decode_seconds: float
    drafts: Counter[str]
    drafted: Counter[tuple[str, int]]
    accepted: Counter[tuple[str, int]]

    @classmethod
    def of(cls, request: Request, first_token_seconds: float, decode_seconds: float) -> "Report":
        counts = request.drafts, request.drafted, request.accepted
        return cls(request.stats, first_token_seconds, decode_seconds, *counts)


def usage(requests: Sequence[Request], choices_each: int) -> dict[str, Any]:
    """A prompt counts once however many choices it has."""
    prompts = total([it.stats for it in requests[::choices_each]])
    generated = sum(it.generated for it in requests)
    drafted, accepted = _by_drafter(requests).get(PredictionDrafter.name, (0, 0))
    return {
        "prompt_tokens": prompts.prompt_tokens,
        "completion_tokens": generated,
        "total_tokens": prompts.prompt_tokens + generated,
        "prompt_tokens_details": {"cached_tokens": prompts.cached_tokens},
        "completion_tokens_details": {
            "accepted_prediction_tokens": accepted,
            "rejected_prediction_tokens": drafted - accepted,
        },
    }


def speculation(requests: Sequence[Request]) -> dict[str, Any]:
    stats = total([it.stats for it in requests])
    names = ("target_passes", "drafted_tokens", "accepted_tokens", "acceptance", "tokens_per_pass")
    by_drafter = {
        name: {"drafted_tokens": drafted, "accepted_tokens": accepted}
        for name, (drafted, accepted) in _by_drafter(requests).items()
    }
    return {name: getattr(stats, name) for name in (*names, "tokens_per_second")} | {
        "by_drafter": by_drafter
    }


def _by_drafter(requests: Sequence[Request]) -> dict[str, tuple[int, int]]:
    drafted, accepted = Counter[str](), Counter[str]()
    for request in requests:
        for (name, depth), count in request.drafted.items():
            drafted[name] += count
            accepted[name] += request.accepted[name, depth]
    return {name: (count, accepted[name]) for name, count in drafted.items()}
