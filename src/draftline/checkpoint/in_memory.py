"""The checkpoint of a model that is already loaded. Its config and tokenizer are saved to a
temporary folder, so that text is handled in one way."""

import json
from typing import Any

import transformers

from draftline.checkpoint.folder import FolderCheckpoint
from draftline.checkpoint.protocol import Checkpoint
from draftline.checkpoint.staging import stage
from draftline.errors import UsageError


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
    generation = getattr(base, "generation_config", None)
    kept = {key: getattr(generation, key, None) for key in ("eos_token_id", "suppress_tokens")}
    (files.folder / "generation_config.json").write_text(json.dumps(kept))
    return FolderCheckpoint(files)
