"""The checkpoint of a model that is already loaded. Its config and tokenizer are saved to a
temporary folder, so that text is handled in one way."""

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
from draftline.checkpoint.folder import FolderCheckpoint
from draftline.checkpoint.protocol import Checkpoint
from draftline.errors import ModelError, UsageError, one_line


def unwrap(module: Any) -> Any:
    """The transformers model inside what `torch.compile` and PEFT return."""
    module = getattr(module, "_orig_mod", module)
    return module.get_base_model() if hasattr(module, "get_base_model") else module


def name_of_module(module: Any) -> str:
    base = unwrap(module)
    name = str(getattr(base, "name_or_path", "") or type(base).__name__)
    if not isinstance(base, transformers.PreTrainedModel):
        raise UsageError(f"{name} is not a transformers model; load it with AutoModelForCausalLM")
    return name


def checkpoint_of(module: Any, tokenizer: Any, trust_remote_code: bool) -> Checkpoint:
    """All but the weights. With no tokenizer, that is loaded from where the model was."""
    base, name = unwrap(module), name_of_module(module)
    if tokenizer is None and not base.name_or_path:
        raise UsageError(f"{name} does not say where its tokenizer is; pass tokenizer=")
    config = json.loads(base.config.to_json_string(use_diff=False))
    tokenizer = base.name_or_path if tokenizer is None else tokenizer
    files = stage(name, config, tokenizer, trust_remote_code)
    eos = getattr(getattr(base, "generation_config", None), "eos_token_id", None)
    (files.folder / "generation_config.json").write_text(json.dumps({"eos_token_id": eos}))
    return FolderCheckpoint(files)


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
