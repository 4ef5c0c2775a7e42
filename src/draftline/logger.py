"""The `draftline` logger, which tells users of choices made for them."""

import logging
import sys
from collections.abc import Callable

Progress = Callable[[str, float], None]
"""A callback for the name of a stage, and the share of it that is done."""


class _UnlessConfigured(logging.Handler):
    """Writes to standard error until the application sets up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if log.handlers == [self] and not logging.getLogger().handlers:
            print(f"draftline: {self.format(record)}", file=sys.stderr)


log = logging.getLogger("draftline")
log.addHandler(_UnlessConfigured())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


def report_loading(model: str, share: float) -> None:
    """A debug record whose `loading` attribute the command line draws as a progress bar."""
    log.debug("%s: %.0f%% loaded", model, 100 * share, extra={"loading": (model, share)})
