"""Reads parts of a file on the Hub by range, so that a model can be judged before its download."""

from dataclasses import dataclass

import huggingface_hub as hub
import numpy as np
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from numpy.typing import NDArray

from draftline.checkpoint.reachability import LONG_WAIT
from draftline.errors import ModelError, one_line


class NoRangesError(ModelError):
    """A download may still work, and explains its own failure better."""


@dataclass(frozen=True)
class RemoteFile:
    name: str
    url: str
    size: int

    @classmethod
    def at(cls, repository: str, name: str, revision: str | None) -> "RemoteFile":
        url = hub.hf_hub_url(repository, name, revision=revision)
        return cls(name, url, _get(url, 0, 1)[1])

    @property
    def identity(self) -> tuple[object, ...]:
        return self.url, self.size

    def read_into(self, values: NDArray[np.uint8], start: int) -> None:
        values.data[:] = _get(self.url, start, len(values))[0]


def _get(url: str, start: int, count: int) -> tuple[bytes, int]:
    """Returns those bytes, and the size of the whole file."""
    headers = {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
    try:
        with hub.get_session().stream(
            "GET",
            url,
            headers=build_hf_headers(headers=headers),
            follow_redirects=True,
            timeout=LONG_WAIT,
        ) as reply:
            if reply.status_code != 206 or len(data := reply.read()) != count:
                raise OSError(f"the reply has the status {reply.status_code}")
            return data, int(reply.headers["Content-Range"].rpartition("/")[2])
    except Exception as error:  # the client passes on its HTTP library's errors
        raise NoRangesError(f"cannot read part of {url} ({one_line(error)}); try again") from error
