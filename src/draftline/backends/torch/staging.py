"""Saves transformers' objects to a temporary folder, so that text is handled in one way."""

import json
import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import transformers

from draftline.backends.torch.network import unwrap
from draftline.checkpoint.files import ModelFiles
from draftline.errors import ModelError, UsageError, one_line


def name_of_module(module: Any) -> str:
    base = unwrap(module)
    name = str(getattr(base, "name_or_path", "") or type(base).__name__)
    if not isinstance(base, transformers.PreTrainedModel):
        raise UsageError(f"{name} is not a transformers model; load it with AutoModelForCausalLM")
    return name


def stage_module(module: Any, tokenizer: Any, trust_remote_code: bool) -> ModelFiles:
    """A loaded model's files, less its weights. With no tokenizer, it is where the model was."""
    base, name = unwrap(module), name_of_module(module)
    if tokenizer is None and not base.name_or_path:
        raise UsageError(f"{name} does not say where its tokenizer is; pass tokenizer=")
    eos = getattr(getattr(base, "generation_config", None), "eos_token_id", None)
    tokenizer = base.name_or_path if tokenizer is None else tokenizer
    config = json.loads(base.config.to_json_string(use_diff=False))
    return _stage(name, config, {"eos_token_id": eos}, tokenizer, trust_remote_code)


def stage_tokenizer(files: ModelFiles, trust_remote_code: bool) -> ModelFiles:
    """The same for a checkpoint whose tokenizer transformers has to convert."""
    generation = files.read_json("generation_config.json")
    return _stage(files.name, files.config, generation, files.name, trust_remote_code)


def _stage(name: str, config: Any, generation: Any, tokenizer: Any, trust: bool) -> ModelFiles:
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _load_tokenizer(tokenizer, trust)
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise UsageError(
            f"tokenizer must be one from transformers, a Hub id or a folder, not {tokenizer!r:.60}"
        )
    folder = Path(tempfile.mkdtemp(prefix="draftline-"))
    (folder / "config.json").write_text(json.dumps(config))
    files = ModelFiles(folder, name)
    weakref.finalize(files, shutil.rmtree, folder, ignore_errors=True)
    (folder / "generation_config.json").write_text(json.dumps(generation))
    tokenizer.save_pretrained(folder)
    if not files.find("tokenizer.json"):
        raise ModelError(
            f"the tokenizer of {name}, {type(tokenizer).__name__}, is written in Python alone; "
            "use one that is backed by the tokenizers library"
        )
    return files


def _load_tokenizer(source: str | os.PathLike[str], trust: bool) -> Any:
    remedy = "use a complete checkpoint, or pass a loaded model with tokenizer="
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=trust)
    except Exception as error:  # from transformers, or a library that it converts with
        raise ModelError(
            f"cannot load a tokenizer from {source} ({one_line(error)}); {remedy}"
        ) from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what a config alone gives
        raise ModelError(f"{source} has no tokenizer.json or other vocabulary; {remedy}")
    return tokenizer
