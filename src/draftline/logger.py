"""The `draftline` logger, which tells users of choices made for them."""

import logging
import sys
from collections.abc import Callable
from pathlib import PurePath

from draftline.terminal import printable_line

Progress = Callable[[str, float], None]
"""A callback for the name of a stage, and the share of it that is done."""


class _UnlessConfigured(logging.Handler):
    """Writes to standard error until the application sets up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if log.handlers == [self] and not logging.getLogger().handlers:
            print(f"draftline: {self.format(record)}", file=sys.stderr)


def _escape_arguments(record: logging.LogRecord) -> bool:
    """A message's arguments may hold users' text, in which a line break would forge a record."""
    if isinstance(record.args, tuple):
        record.args = tuple(
            printable_line(str(value)) if isinstance(value, str | PurePath | Exception) else value
            for value in record.args
        )
    return True


log = logging.getLogger("draftline")
log.addFilter(_escape_arguments)
log.addHandler(_UnlessConfigured())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


def report_loading(model: str, share: float) -> None:
    """A debug record whose `loading` attribute the command line draws as a progress bar."""
    log.debug("%s: %.0f%% loaded", model, 100 * share, extra={"loading": (model, share)})
