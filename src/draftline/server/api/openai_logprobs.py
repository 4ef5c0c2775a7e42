"""Logprobs in the shapes of OpenAI's two APIs, and of vLLM's scored prompts."""

from collections.abc import Sequence

from draftline.server.api.adapter import (
    Json,
)
from draftline.server.events import (
    Opened,
    Scored,
    ScoredToken,
)

_MIN_LOGPROB = -9999.0  # JSON has no infinity


def logprob_entry(token: Scored) -> Json:
    logprob = max(token.logprob, _MIN_LOGPROB)
    return {"token": _shown(token.data), "logprob": logprob, "bytes": list(token.data)}


def text_logprobs(tokens: Sequence[ScoredToken]) -> Json:
    def by_text(token: ScoredToken) -> Json:
        entries = (*token.top, token.token)
        return {_shown(data): max(logprob, _MIN_LOGPROB) for _, data, logprob in entries}

    return {
        "tokens": [_shown(token.token.data) for token in tokens],
        "token_logprobs": [max(token.token.logprob, _MIN_LOGPROB) for token in tokens],
        "top_logprobs": list(map(by_text, tokens)),
        "text_offset": [token.offset for token in tokens],
    }


def as_vllm_scores_prompts(event: Opened) -> Json:
    """A token's rank is known only if it is among the top."""

    def by_id(token: ScoredToken) -> Json:
        ranked = [(None, token.token), *enumerate(token.top, 1)]
        return {
            str(token_id): {
                "logprob": max(logprob, _MIN_LOGPROB),
                "rank": rank,
                "decoded_token": _shown(data),
            }
            for rank, (token_id, data, logprob) in ranked
        }

    return {"prompt_logprobs": [None, *map(by_id, event.prompt_logprobs[1:])]}


def _shown(data: bytes) -> str:
    return data.decode(errors="backslashreplace")
