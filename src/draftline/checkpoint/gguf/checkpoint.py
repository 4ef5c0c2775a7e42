"""A checkpoint in one GGUF file, or in the parts of a split one."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from draftline.checkpoint.config import Config
from draftline.checkpoint.gguf.architectures import architecture_of
from draftline.checkpoint.gguf.config import ROPE_TENSORS, read_config
from draftline.checkpoint.gguf.header import Header, HeaderError, read_header
from draftline.checkpoint.gguf.sources import GgufSource
from draftline.checkpoint.gguf.tensors import as_in_transformers, stored_tensors
from draftline.checkpoint.gguf.vocabulary import Vocabulary
from draftline.checkpoint.identity import digest_of
from draftline.checkpoint.tensors import BLOCK_TYPES, Tensor, Tensors
from draftline.errors import ModelError
from draftline.text.chat import ChatTemplate
from draftline.text.tokenizer import Tokenizer

_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}


class GgufCheckpoint:
    is_pickled, is_native_only, adapter = False, True, None

    def __init__(self, source: GgufSource) -> None:
        """It reads the headers, so a damaged file is refused here."""
        self.name, self.revision, self._source = source.name, source.revision, source
        self.location = source.paths[0]
        self.source = str(self.location)
        self._stored: dict[str, Tensor] = {}
        self._headers = [self._read_part(*part) for part in enumerate(source.paths)]
        self._metadata = Config(self.name, self._headers[0].metadata, "GGUF header")
        self._architecture = architecture_of(self._metadata)
        for header in self._headers:
            with self._reading(header.file.path):
                self._stored |= stored_tensors(self.name, header)

    @cached_property
    def config(self) -> Config:
        return read_config(self._metadata, self._stored)

    @property
    def generation_config(self) -> dict[str, Any]:
        metadata = self._metadata
        return {name: metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}

    @property
    def eos_token_ids(self) -> frozenset[int]:
        return self._vocabulary.end_ids

    @property
    def tokenizer(self) -> Tokenizer:
        return self._vocabulary.tokenizer

    @property
    def chat_template(self) -> ChatTemplate:
        return self._vocabulary.chat_template

    @property
    def is_quantised(self) -> bool:
        return any(tensor.dtype in BLOCK_TYPES for tensor in self._stored.values())

    def tensors(self) -> Tensors:
        architecture = self._architecture
        tensors = as_in_transformers(
            {name: tensor for name, tensor in self._stored.items() if name not in ROPE_TENSORS},
            architecture.renamed,
            depth=self.config.count("num_hidden_layers") if self._has_draft_layers else None,
            interleaved_head_dim=self.config.count("head_dim") * architecture.interleaved,
            norms_plus_one=architecture.norms_plus_one,
        )
        return Tensors(self.name, tensors, self.config.name, self._source.remedy)

    def head_tensors(self, stem: str | None = None) -> Tensors:
        return self.tensors()

    def weight_bytes(self) -> int:
        return sum(header.file.size for header in self._headers)

    def weights_digest(self, *, sampled: bool = False) -> str:
        """It covers the tokenizer and the template too."""
        with self.location.open("rb") as file:
            header = file.read(self._headers[0].nbytes)
        weights = digest_of([part.file for part in self._headers], sampled)
        return hashlib.sha256(header + weights.encode()).hexdigest()[:16]

    def tokenizer_files(self) -> list[Path]:
        return []

    def damaged(self, part: str, cause: str) -> ModelError:
        subject = part if self.name.endswith(part) else f"{part} of {self.name}"
        return ModelError(f"cannot read {subject} ({cause}); {self._source.remedy}")

    @property
    def _has_draft_layers(self) -> bool:
        metadata = self._metadata
        return bool(metadata.get(f"{metadata.get('general.architecture')}.nextn_predict_layers"))

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        embedding = self._stored.get("token_embd.weight")
        return Vocabulary(self._metadata, embedding.shape[0] if embedding else None)

    def _read_part(self, index: int, path: Path) -> Header:
        with self._reading(path):
            header = read_header(path)
        claimed = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if claimed != (index, len(self._source.paths)):
            raise ModelError(
                f"{path.name} says that it is one of {claimed[1]!r:.20} parts, but is not named "
                "so; keep all the parts in one folder, named as NAME-00001-of-00002.gguf is"
            )
        return header

    @contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        try:
            yield
        except HeaderError as error:
            raise self.damaged(path.name, str(error)) from error
        except OSError as error:
            raise ModelError(
                f"cannot read {path} ({error.strerror}); check its permissions"
            ) from error
