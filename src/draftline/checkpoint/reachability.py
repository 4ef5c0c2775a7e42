"""Finds out quickly whether the Hub answers. Its client would retry for minutes, and a model that
is in the cache should not wait for that."""

import threading
import time
from contextlib import suppress

import huggingface_hub as hub

SHORT_WAIT, LONG_WAIT = 2, 30
"""Seconds, for a file that we can do without and for one that we cannot."""


class _Probe(threading.Thread):
    """It is a thread because no timeout covers the lookup of a name."""

    def __init__(self, endpoint: str) -> None:
        super().__init__(daemon=True)
        self.endpoint, self.started_at, self.answered = endpoint, time.monotonic(), False
        self.start()

    def run(self) -> None:
        with suppress(Exception):  # the client passes on its HTTP library's errors
            reply = hub.get_session().head(self.endpoint, timeout=LONG_WAIT, follow_redirects=False)
            # These come from a proxy that cannot reach it either.
            self.answered = reply.status_code not in (502, 503, 504)


_probes: dict[str, _Probe] = {}


def hub_answers(seconds: float) -> bool:
    """Calls that come close together share one request, and so one wait."""
    if hub.constants.HF_HUB_OFFLINE:
        return False
    probe = _probes.get(endpoint := hub.constants.ENDPOINT)
    if not probe or time.monotonic() > probe.started_at + LONG_WAIT:
        probe = _probes[endpoint] = _Probe(endpoint)
    probe.join(probe.started_at + seconds - time.monotonic())
    return probe.answered
