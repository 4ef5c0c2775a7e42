"""Saves a config and a tokenizer from transformers to a temporary folder."""

import json
import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import transformers
from transformers.utils.hub import cached_file, resolve_revision

from draftline.checkpoint.files import ModelFiles, split_revision
from draftline.errors import ModelError, UsageError, one_line


def stage(
    name: str, config: Any, tokenizer: Any, trust: bool, revision: str | None = None
) -> ModelFiles:
    """A temporary folder with a config and a tokenizer, which transformers converts if need be."""
    original = None
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer, original = _load_tokenizer(*split_revision(tokenizer, revision), trust)
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise UsageError(
            f"tokenizer must be one from transformers, a Hub id or a folder, not {tokenizer!r:.60}"
        )
    folder = Path(tempfile.mkdtemp(prefix="draftline-"))
    (folder / "config.json").write_text(json.dumps(config))
    files = ModelFiles(folder, name)
    weakref.finalize(files, shutil.rmtree, folder, ignore_errors=True)
    tokenizer.save_pretrained(folder)
    if not files.find("tokenizer.json"):
        raise ModelError(
            f"the tokenizer of {name}, {type(tokenizer).__name__}, is written in Python alone; "
            "use one that is backed by the tokenizers library"
        )
    if original:  # transformers rebuilds some tokenizers by their class, and not as they were saved
        added = {"added_tokens": files.read_json("tokenizer.json")["added_tokens"]}
        (folder / "tokenizer.json").write_text(json.dumps(original | added))
    return files


def _load_tokenizer(
    source: str | os.PathLike[str], revision: str | None, trust: bool
) -> tuple[Any, dict[str, Any] | None]:
    """The tokenizer, and its authors' tokenizer.json if there is one."""
    source = os.path.expanduser(source)
    remedy = "use a complete checkpoint, or pass a loaded model with tokenizer="
    try:
        commit = resolve_revision(source, revision)
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source, revision=commit, trust_remote_code=trust
        )
        path = cached_file(
            source,
            "tokenizer.json",
            revision=commit,
            local_files_only=True,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        original = json.loads(Path(path).read_bytes()) if path else None
    except Exception as error:  # from transformers, or a library that it converts with
        raise ModelError(
            f"cannot load a tokenizer from {source} ({one_line(error)}); {remedy}"
        ) from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what a config alone gives
        raise ModelError(f"{source} has no tokenizer.json or other vocabulary; {remedy}")
    return tokenizer, original
