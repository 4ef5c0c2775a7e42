"""Any checkpoint with a LoRA adapter merged into it."""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from draftline.checkpoint.adapter import CONFIG, EMBEDDING, OUTPUT, Adapter
from draftline.checkpoint.config import Config
from draftline.checkpoint.folder import FolderCheckpoint
from draftline.checkpoint.identity import digest_of
from draftline.checkpoint.protocol import Checkpoint
from draftline.checkpoint.tensors import Tensors
from draftline.errors import ModelError
from draftline.logger import log
from draftline.text.chat import ChatTemplate
from draftline.text.tokenizer import Tokenizer


class AdaptedCheckpoint:
    is_quantised = False  # the matrices that are merged are not

    def __init__(self, name: str, base: Checkpoint, adapter: Adapter) -> None:
        self.name, self.adapter, self._base = name, adapter, base
        self.modelfile = base.modelfile
        self.is_native_only, self.is_drafter = base.is_native_only, base.is_drafter
        # Training may have added tokens or changed the template, and then saved them beside it.
        has_tokenizer = adapter.files.find("tokenizer.json")
        self._text = FolderCheckpoint(adapter.files) if has_tokenizer else base

    @property
    def own_draft(self) -> str | None:
        return self._base.own_draft

    @property
    def source(self) -> str:
        return self._base.source

    @property
    def revision(self) -> str | None:
        return self._base.revision

    @property
    def location(self) -> Path:
        return self._base.location

    @cached_property
    def config(self) -> Config:
        config, size = self._base.config, self.adapter.vocab_size
        return config.updated({"vocab_size": size}) if size else config

    @property
    def generation_config(self) -> Mapping[str, Any]:
        return self._base.generation_config

    @property
    def eos_token_ids(self) -> frozenset[int]:
        return self._base.eos_token_ids

    @property
    def tokenizer(self) -> Tokenizer:
        return self._text.tokenizer

    @property
    def chat_template(self) -> ChatTemplate:
        own = self._text.chat_template
        return own if own.exists else self._base.chat_template

    @property
    def is_pickled(self) -> bool:
        return self._base.is_pickled

    def remote_tensors(self) -> Tensors | None:
        return None if self.adapter.vocab_size else self._base.remote_tensors()

    def tensors(self) -> Tensors:
        tensors = self._base.tensors()
        if self.adapter.changes_a_table and EMBEDDING in tensors:
            tensors.left.setdefault(OUTPUT, tensors.left[EMBEDDING])  # tied tables part, as in PEFT
        tensors.left = self.adapter.merged(tensors.left, self._base.name)
        if self._base.is_quantised:
            log.info("the matrices that %s changes are no longer quantised", self.adapter.name)
        return tensors

    def head_tensors(self, stem: str | None = None) -> Tensors:
        return self.tensors()

    def weight_bytes(self) -> int:
        return self._base.weight_bytes()

    def weights_digest(self, *, sampled: bool = False) -> str:
        base = self._base.weights_digest(sampled=sampled)
        own = digest_of([self.adapter.weights], sampled), self.adapter.files.read_text(CONFIG)
        return hashlib.sha256(repr((base, own)).encode()).hexdigest()[:16]

    def tokenizer_files(self) -> list[Path]:
        return self._text.tokenizer_files()

    def damaged(self, part: str, cause: str) -> ModelError:
        return self._base.damaged(part, cause)
