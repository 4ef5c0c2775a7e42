"""Failures in the shape that OpenAI's clients read."""

import traceback
from dataclasses import astuple, dataclass
from typing import Any

from draftline.errors import ContextError, DraftlineError, UsageError
from draftline.logger import log

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


@dataclass(eq=False)
class ApiError(Exception):
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ApiError, astuple(self)

    @classmethod
    def of(cls, error: BaseException) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ContextError):
            return cls(400, str(error), code="context_length_exceeded")
        if isinstance(error, UsageError):
            return cls(400, str(error))
        # Its message could quote a prompt, so the log gets only where it came from.
        frames = "".join(traceback.format_tb(error.__traceback__))
        log.error(f"a request failed with {type(error).__name__}:\n{frames.rstrip()}")
        known = isinstance(error, DraftlineError)
        return cls(500, str(error) if known else "the server failed; its log says where")

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        # It may quote text that is not valid Unicode.
        message = self.message[:1000].encode(errors="replace").decode()
        error = {"message": message, "type": _TYPES.get(self.status, kind)}
        return {"error": error | {"param": self.param, "code": self.code}}


def unsupported(param: str, remedy: str = "leave it out") -> ApiError:
    return ApiError(400, f"{param} is not supported; {remedy}", param, "unsupported_parameter")
