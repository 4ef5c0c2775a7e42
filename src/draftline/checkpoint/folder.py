"""A checkpoint as transformers' `save_pretrained()` writes it, in a folder or on the Hub."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from draftline.checkpoint.config import Config
from draftline.checkpoint.files import ModelFiles
from draftline.checkpoint.identity import WeightFile, digest_of
from draftline.checkpoint.modelfile import Modelfile
from draftline.checkpoint.pickles import as_safetensors
from draftline.checkpoint.safetensors import read_tensors
from draftline.checkpoint.tensors import Tensors
from draftline.errors import USE_ORIGINAL, ModelError, one_line
from draftline.extras import has_torch_extra
from draftline.text.chat import ChatTemplate
from draftline.text.tokenizer import Tokenizer

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


@dataclass(eq=False)
class FolderCheckpoint:
    files: ModelFiles
    _: KW_ONLY
    converts_tokenizer: bool = True
    """Whether transformers may convert a tokenizer that has no tokenizer.json."""
    trust_remote_code: bool = False

    is_native_only, is_quantised, adapter = False, False, None
    modelfile, own_draft, is_drafter = Modelfile(), None, False

    @property
    def name(self) -> str:
        return self.files.name

    @property
    def source(self) -> str:
        return self.files.source

    @property
    def revision(self) -> str | None:
        return self.files.revision

    @property
    def location(self) -> Path:
        return self.files.folder

    @cached_property
    def config(self) -> Config:
        config = Config(self.name, self.files.read_json("config.json"))
        if config.get("quantization"):
            raise ModelError(f"{self.name} is quantised for MLX, which is not read; {USE_ORIGINAL}")
        return config

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return self.files.read_json("generation_config.json")

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        source, eos = "generation_config.json", self.generation_config.get("eos_token_id")
        if eos is None:
            inherited = self.config.section("text_config").get("eos_token_id")
            source, eos = "config.json", self.config.get("eos_token_id", inherited)
        ids = [] if eos is None else eos if isinstance(eos, list) else [eos]
        if not all(type(token) is int for token in ids):
            raise self.damaged(source, "eos_token_id must be a token id or a list of them")
        return frozenset(ids)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        files = self._text_files
        path, config = files.require("tokenizer.json"), files.read_json("tokenizer_config.json")
        if "added_tokens_decoder" not in config:  # an older layout
            config |= files.read_json("special_tokens_map.json")
        try:
            inner = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        except Exception as error:  # the library raises nothing more specific
            raise files.damaged(path.name, one_line(error)) from error
        try:
            return Tokenizer(inner, config)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise files.damaged("tokenizer_config.json", one_line(error)) from error

    @cached_property
    def chat_template(self) -> ChatTemplate:
        tokenizer, own_file = self.tokenizer, self._text_files.read_text("chat_template.jinja")
        source = own_file or tokenizer.config.get("chat_template")
        if not source and any(key.endswith("_config") for key in self.config.values):
            # It may be kept with the processor.
            for name in ("chat_template.json", "processor_config.json"):
                source = source or self._text_files.read_json(name).get("chat_template")
        if own_file:
            for_tools = self._text_files.read_text("additional_chat_templates/tool_use.jinja")
            source = {"default": own_file, "tool_use": for_tools}
        return ChatTemplate(self.name, source, tokenizer.named_tokens)

    @property
    def is_pickled(self) -> bool:
        return self.files.is_pickled

    def remote_tensors(self) -> None:
        return None

    def tensors(self) -> Tensors:
        self.files.weights()  # which refuses pickled ones
        return read_tensors(self.files, self._weights)

    def head_tensors(self, stem: str | None = None) -> Tensors:
        files = self.files
        if stem and (own_file := files.find(f"{stem}.safetensors")):
            return read_tensors(files, [WeightFile.at(own_file)])
        if stem and (own_file := files.find(f"{stem}.pt")):
            return self._converted([own_file])
        return self._converted(files.weights(pickled=True)) if self.is_pickled else self.tensors()

    def weight_bytes(self) -> int:
        return sum(file.size for file in self._weights)

    def weights_digest(self, *, sampled: bool = False) -> str:
        return digest_of(self._weights, sampled)

    def tokenizer_files(self) -> list[Path]:
        return [*filter(None, map(self._text_files.find, _TOKENIZER_FILES))]

    def damaged(self, part: str, cause: str) -> ModelError:
        return self.files.damaged(part, cause)

    def _converted(self, pickles: Sequence[Path]) -> Tensors:
        converted = [WeightFile.at(as_safetensors(self.files, path)) for path in pickles]
        return read_tensors(self.files, converted)

    @cached_property
    def _weights(self) -> list[WeightFile]:
        return [*map(WeightFile.at, self.files.weights(pickled=True))]

    @cached_property
    def _text_files(self) -> ModelFiles:
        files = self.files
        if files.find("tokenizer.json") or not (self.converts_tokenizer and has_torch_extra()):
            return files
        files.raise_if_unreachable()
        from draftline.checkpoint.staging import stage

        return stage(
            self.name, self.config.values, self.source, self.trust_remote_code, self.revision
        )
