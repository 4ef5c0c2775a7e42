"""How far the prefill of a prompt has come."""

from collections.abc import Callable
from typing import NamedTuple

from draftline.logger import log

LOG_SECONDS = 10


class PrefillProgress(NamedTuple):
    total: int
    cached: int
    processed: int
    """This includes the cached tokens."""
    seconds: float


OnProgress = Callable[[PrefillProgress], None]


class ProgressLog:
    """Logs a line for each LOG_SECONDS of one prompt's prefill."""

    def __init__(self) -> None:
        self._logged_at = 0.0

    def __call__(self, progress: PrefillProgress) -> None:
        total, cached, processed, seconds = progress
        if seconds >= self._logged_at + LOG_SECONDS and cached < processed < total:
            self._logged_at, rate = seconds, (processed - cached) / seconds
            message = (
                "prefilled %d of %d tokens (%d cached), at %.0f a second; %.0f s or more to go"
            )
            log.info(message, processed, total, cached, rate, (total - processed) / rate)
