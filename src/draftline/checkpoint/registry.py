"""Chooses the Checkpoint implementation for what a user names."""

import os
from collections.abc import Iterator
from contextlib import suppress

from draftline.checkpoint import adapter as adapters
from draftline.checkpoint.adapted import AdaptedCheckpoint
from draftline.checkpoint.adapter import Adapter
from draftline.checkpoint.files import ModelFiles, cached_repositories
from draftline.checkpoint.folder import FolderCheckpoint
from draftline.checkpoint.gguf.checkpoint import GgufCheckpoint
from draftline.checkpoint.gguf.sources import find_gguf
from draftline.checkpoint.protocol import Checkpoint
from draftline.errors import DraftlineError, ModelError, UsageError

Source = str | os.PathLike[str]


def open_checkpoint(
    source: Source,
    *,
    revision: str | None = None,
    lora: Source | None = None,
    trust_remote_code: bool = False,
) -> Checkpoint:
    """`source` is a model or an adapter, in any form that docs/models.md lists."""
    if lora is not None and not (isinstance(lora, str | os.PathLike) and os.fspath(lora)):
        raise UsageError(f"lora must be an adapter's folder or Hub id, not {lora!r:.60}")
    adapter = None if lora is None else Adapter.open(lora)
    found = _open(source, revision, trust_remote_code)
    if not isinstance(found, Adapter):
        return AdaptedCheckpoint(found.name, found, adapter) if adapter else found
    if adapter:
        raise UsageError(f"{found.name} is an adapter too; give its base as the model")
    name, base_revision = found.base
    try:
        base = _open(name, base_revision, trust_remote_code)
    except DraftlineError as error:
        raise ModelError(
            f"the base of the adapter {found.name} cannot be used: {error}; "
            "or give the base as the model, and the adapter with --lora"
        ) from error
    if isinstance(base, Adapter):
        raise ModelError(f"the base of the adapter {found.name} is an adapter too; merge that one")
    return AdaptedCheckpoint(found.name, base, found)


def _open(source: Source, revision: str | None, trust_remote_code: bool) -> Checkpoint | Adapter:
    if gguf := find_gguf(source, revision):
        return GgufCheckpoint(gguf)
    files = ModelFiles(source, revision=revision, anchor=None)
    if files.holds_no_weights_but(adapters.CONFIG):
        files.pin(adapters.CONFIG)
        return Adapter(files)
    files.pin("config.json")
    return FolderCheckpoint(files, trust_remote_code=trust_remote_code)


def cached_checkpoints() -> Iterator[Checkpoint]:
    """The models in the Hub's local cache. Reading them needs neither the network nor PyTorch."""
    for repo in cached_repositories():
        if "main" in repo.refs:
            with suppress(DraftlineError, OSError):
                files = ModelFiles(repo.refs["main"].snapshot_path, repo.repo_id)
                yield FolderCheckpoint(files, converts_tokenizer=False)
