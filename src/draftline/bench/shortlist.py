"""Finds the drafts that might suit a target, with no download but that of its sibling."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub

from draftline.backends.heads.reading import read_head
from draftline.checkpoint.files import ModelFiles
from draftline.errors import DraftlineError
from draftline.spec_decode.registry import DraftLoader
from draftline.spec_decode.siblings import share_vocabulary, sibling_of
from draftline.text.tokenizer import Tokenizer

# The least that each could cost, as a share of a pass of the target in 16 bits.
_INT4_COPY, _SKIPPING = 0.28, 0.3


@dataclass(frozen=True)
class Entry:
    draft: str
    """As `--draft` takes it."""
    origin: str
    least_share: float = 0
    """Of the target's cost."""
    folder: Path | None = None


def shortlist(drafts: DraftLoader) -> Iterator[Entry]:
    """Cheapest first."""
    yield Entry("lookup", "built in")
    if sibling := sibling_of(drafts.target, drafts.tokenizer):
        yield Entry(sibling, "sibling")
    yield from sorted(_cached(drafts), key=lambda it: it.least_share)
    info = drafts.model.info
    if (narrowness := 2 * info.parameters / info.pass_bytes) < 2.5:
        yield Entry("self:int4", "built in", _INT4_COPY * max(narrowness, 0.4))
    if info.supports_trees:
        yield Entry("skip", "built in", _SKIPPING)


def _cached(drafts: DraftLoader) -> Iterator[Entry]:
    """Heads that fit, and smaller models with the target's vocabulary."""
    try:
        repos = [it for it in hub.scan_cache_dir().repos if it.repo_type == "model"]
    except (hub.CacheNotFound, OSError, ValueError):
        return
    target_size = _size(drafts.weights)
    for repo in (it for it in repos if "main" in it.refs):
        folder = repo.refs["main"].snapshot_path
        with suppress(DraftlineError, OSError):  # most are other things altogether
            files = ModelFiles(folder, repo.repo_id)
            if files.folder == drafts.weights.folder or files.is_pickled:
                continue
            if read_head(files, drafts.model.info):
                yield Entry(repo.repo_id, "Hub cache", 0, folder)
            elif (size := _size(files)) < target_size and share_vocabulary(
                drafts.tokenizer, Tokenizer(files)
            ):
                # In int4 it would be a quarter of what is stored.
                yield Entry(
                    repo.repo_id, "Hub cache", size / 4 / drafts.model.info.pass_bytes, folder
                )


def _size(files: ModelFiles) -> int:
    return sum(it.stat().st_size for it in files.weights(pickled=True))
