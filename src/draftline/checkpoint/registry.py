"""Chooses the Checkpoint implementation for what a user names."""

import os
from collections.abc import Iterator
from contextlib import suppress

import huggingface_hub as hub

from draftline.checkpoint.files import ModelFiles
from draftline.checkpoint.folder import FolderCheckpoint
from draftline.checkpoint.protocol import Checkpoint
from draftline.errors import DraftlineError


def open_checkpoint(
    source: str | os.PathLike[str], *, revision: str | None = None, trust_remote_code: bool = False
) -> Checkpoint:
    """`source` is a folder, a Hub id, or `ID@revision`."""
    files = ModelFiles(source, revision=revision)
    return FolderCheckpoint(files, trust_remote_code=trust_remote_code)


def cached_checkpoints() -> Iterator[Checkpoint]:
    """The models in the Hub's local cache. Reading them needs neither the network nor PyTorch."""
    try:
        repos = hub.scan_cache_dir().repos
    except (hub.CacheNotFound, OSError, ValueError):
        return
    for repo in repos:
        if repo.repo_type == "model" and "main" in repo.refs:
            with suppress(DraftlineError, OSError):
                files = ModelFiles(repo.refs["main"].snapshot_path, repo.repo_id)
                yield FolderCheckpoint(files, converts_tokenizer=False)
