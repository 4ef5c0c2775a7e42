"""A checkpoint in one GGUF file, or in the parts of a split one."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from draftline.checkpoint.config import Config
from draftline.checkpoint.gguf.architectures import ARCHITECTURES, Architecture
from draftline.checkpoint.gguf.config import ROPE_TENSORS, read_config
from draftline.checkpoint.gguf.header import Header, HeaderError, UnreadHeaderError, read_header
from draftline.checkpoint.gguf.heads import HEADS, as_a_head
from draftline.checkpoint.gguf.sources import GgufSource
from draftline.checkpoint.gguf.spellings import respelled_keys, respelled_tensors
from draftline.checkpoint.gguf.stand_ins import stand_in_for
from draftline.checkpoint.gguf.tensors import as_in_transformers, stored_tensors
from draftline.checkpoint.gguf.vocabulary import Vocabulary
from draftline.checkpoint.identity import WeightFile, digest_of
from draftline.checkpoint.tensors import BLOCK_TYPES, File, StoredTensor, Tensors
from draftline.errors import ModelError
from draftline.logger import log
from draftline.text.chat import ChatTemplate, MissingTemplate
from draftline.text.tokenizer import Tokenizer

_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}
_OTHER_FILE = "use another file of the model, or its original safetensors checkpoint"
"""The remedy for a file that is whole, and laid out in a way that is not read."""


class GgufCheckpoint:
    is_pickled, is_native_only, adapter = False, True, None

    def __init__(self, source: GgufSource) -> None:
        """It reads the headers, so a damaged file is refused here."""
        self.name, self.modelfile = source.name, source.modelfile
        self._open(source)

    @property
    def location(self) -> Path:
        return self._files[0].path

    @property
    def source(self) -> str:
        return str(self.location)

    @property
    def revision(self) -> str | None:
        return self._source.revision if self._files else None

    @property
    def own_draft(self) -> str | None:
        return self._source.find_draft()

    @cached_property
    def config(self) -> Config:
        return read_config(self._architecture, self._metadata, self._stored)

    @property
    def generation_config(self) -> dict[str, Any]:
        metadata = self._metadata
        values = {name: metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
        return values | {"suppress_tokens": metadata.get("tokenizer.ggml.suppress_tokens")}

    @property
    def eos_token_ids(self) -> frozenset[int]:
        return self._vocabulary.end_ids

    @property
    def tokenizer(self) -> Tokenizer:
        return self._vocabulary.tokenizer

    @cached_property
    def chat_template(self) -> ChatTemplate:
        vocabulary, go_template = self._vocabulary, self._source.go_template
        if (own := vocabulary.chat_template()).exists or not go_template:
            if go_template and "{{" in go_template:
                log.info(
                    "using the Jinja template in %s's file, and not its Go template", self.name
                )
            return own
        if source := stand_in_for(go_template, self.config):
            return vocabulary.chat_template(source)
        return MissingTemplate(
            f"{self.name} has only Ollama's template, which is not read, and none of ours is for "
            "its family; give a Jinja one with --chat-template, or give raw text"
        )

    @property
    def is_drafter(self) -> bool:
        names = " ".join(self._stored)
        return self._architecture.is_head or (".nextn." in names and "blk.0." not in names)

    @property
    def is_quantised(self) -> bool:
        return any(tensor.dtype in BLOCK_TYPES for tensor in self._stored.values())

    def remote_tensors(self) -> Tensors | None:
        return self._tensors() if self._source.download else None

    def tensors(self) -> Tensors:
        _ = self._files
        return self._tensors()

    def head_tensors(self, stem: str | None = None) -> Tensors:
        return self.tensors()

    def weight_bytes(self) -> int:
        return sum(header.file.size for header in self._headers)

    def weights_digest(self, *, sampled: bool = False) -> str:
        """It covers the tokenizer and the template too."""
        first = self._files[0]
        first.read_into(header := np.empty(self._headers[0].nbytes, np.uint8), 0)
        weights = digest_of(self._files, sampled)
        return hashlib.sha256(header.tobytes() + weights.encode()).hexdigest()[:16]

    def tokenizer_files(self) -> list[Path]:
        return []

    def damaged(self, part: str, cause: str) -> ModelError:
        subject = part if self.name.endswith(part) else f"{part} of {self.name}"
        return ModelError(f"cannot read {subject} ({cause}); {self._source.remedy}")

    @cached_property
    def _files(self) -> list[WeightFile]:
        """Downloads them, if they are still on the Hub."""
        if download := self._source.download:
            seen = [(header.metadata, header.tensors) for header in self._headers]
            self._open(download())
            if seen != [(header.metadata, header.tensors) for header in self._headers]:
                raise ModelError(f"{self.name} changed on the Hub during its download; try again")
        return [header.file for header in self._headers if isinstance(header.file, WeightFile)]

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        embedding = self._stored.get("token_embd.weight")
        return Vocabulary(self._metadata, embedding.shape[0] if embedding else None)

    def _open(self, source: GgufSource) -> None:
        self._source, headers, stored = source, list[Header](), dict[str, StoredTensor]()
        for file in source.files:
            with self._reading(file):
                headers.append(read_header(file))
        # Some of Ollama's manifests list the part for images as a layer of the model.
        text = [part for part in headers if part.metadata.get("general.architecture") != "clip"]
        self._headers = _in_order(text or headers)
        for header in self._headers:
            with self._reading(header.file):
                stored |= stored_tensors(self.name, header)
        keys = respelled_keys(self._headers[0].metadata, stored)
        self._metadata = Config(self.name, keys, "GGUF header")
        self._architecture = _architecture_of(self._metadata)
        name = keys["general.architecture"]
        self._stored = respelled_tensors(stored, name, self._architecture.renamed)

    def _tensors(self) -> Tensors:
        architecture, config = self._architecture, self.config
        name = self._metadata.get("general.architecture")
        has_mtp = self._metadata.get(f"{name}.nextn_predict_layers") and not architecture.is_head
        tensors = as_in_transformers(
            {name: tensor for name, tensor in self._stored.items() if name not in ROPE_TENSORS},
            architecture.renamed,
            depth=config.count("num_hidden_layers") if has_mtp else None,
            interleaved_head_dim=config.count("head_dim") * architecture.interleaved,
            norms_plus_one=architecture.norms_plus_one,
        )
        if architecture.is_head:
            tensors = as_a_head(tensors, architecture.model_type)
        return Tensors(self.name, tensors, config.name, _OTHER_FILE)

    @contextmanager
    def _reading(self, file: File) -> Iterator[None]:
        try:
            yield
        except UnreadHeaderError as error:
            raise ModelError(f"cannot read {self.name} ({error}); {_OTHER_FILE}") from error
        except HeaderError as error:
            raise self.damaged(file.name, str(error)) from error


def _in_order(parts: list[Header]) -> list[Header]:
    """Ollama's store does not keep their names."""
    by_number = {repr(part.metadata.get("split.no", 0)): part for part in parts}
    for index, part in enumerate(parts):
        count = part.metadata.get("split.count") or 1
        if count != len(parts) or repr(index) not in by_number:
            raise ModelError(
                f"{part.file.name} says that it is one of {count!r:.20} parts, but is not named "
                "so; keep all the parts in one folder, named as NAME-00001-of-00002.gguf is"
            )
    return [by_number[repr(index)] for index in range(len(parts))]


def _architecture_of(metadata: Config) -> Architecture:
    name = str(metadata.get("general.architecture"))
    if metadata.get("general.type") == "adapter":
        raise ModelError(
            f"{metadata.model} is a LoRA adapter in GGUF, which is not read; "
            "give the PEFT adapter that it was made from"
        )
    if name == "clip":
        raise ModelError(f"{metadata.model} is a model's part for images; give its main file")
    if name not in (known := ARCHITECTURES | HEADS):
        raise ModelError(
            f"{metadata.model} has the architecture {name!r:.60}, which is not read from GGUF; "
            "use the original safetensors checkpoint, which PyTorch may run"
        )
    return known[name]
