"""Tells users of a download that they did not name: its size, its reason, and how to decline."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import huggingface_hub as hub
from rich.filesize import decimal

from draftline.logger import log

_explanation = ContextVar("explanation", default="")


@contextmanager
def unrequested(reason: str, alternative: str) -> Iterator[None]:
    token = _explanation.set(f"{reason}; to decline, stop and {alternative}")
    try:
        yield
    finally:
        _explanation.reset(token)


def announce(repository: str, name: str, revision: str | None) -> bool:
    """Call before a file of weights is downloaded. Returns whether it said anything."""
    if not (explanation := _explanation.get()):
        return False
    size = None
    with suppress(Exception):  # the download itself will say what is wrong
        size = hub.get_hf_file_metadata(hub.hf_hub_url(repository, name, revision=revision)).size
    if size:
        log.warning("downloading %s of %s (%s), %s", name, repository, decimal(size), explanation)
    return bool(size)
