"""Finds a model's files in a folder or on the Hugging Face Hub."""

import errno
import json
import os
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from draftline.errors import USE_ORIGINAL, ModelError, UsageError, one_line

_SAFETENSORS, _PICKLED = "model.safetensors", "pytorch_model.bin"


class ModelFiles:
    """One model's files. Each is fetched when first asked for, so that a model that cannot run is
    refused before its weights are downloaded. Files already in the Hub's cache need no network."""

    def __init__(self, model: str | os.PathLike[str], name: str | None = None) -> None:
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            raise UsageError(f"a model must be a Hub id or a folder, not {model!r}")
        self.name = name or os.fspath(model)
        self._folder = _local_folder(model)
        self._unreachable: ModelError | None = None
        self._config_path = self.find("config.json") or self._refuse_packaging("config.json")

    @property
    def revision(self) -> str | None:
        """The Hub commit that the files come from."""
        return None if self._folder else self._config_path.parent.name

    @property
    def folder(self) -> Path:
        """Where the files that have been fetched are."""
        return self._config_path.parent

    @property
    def is_pickled(self) -> bool:
        return not self._has_weights(_SAFETENSORS) and self._has_weights(_PICKLED)

    def find(self, name: str) -> Path | None:
        """The file, or None if the model has none. Offline, a file not in the cache is absent."""
        if self._folder:
            return self._folder / name if (self._folder / name).is_file() else None
        cached = hub.try_to_load_from_cache(self.name, name)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        return None if self._unreachable else self._download(name)

    def require(self, name: str) -> Path:
        return self.find(name) or self._refuse_packaging(name)

    def read_text(self, name: str) -> str | None:
        path = self.find(name)
        try:
            return path.read_text(encoding="utf-8-sig") if path else None
        except (OSError, UnicodeError) as error:
            raise self.damaged(name, one_line(error)) from error

    def read_json(self, name: str) -> dict[str, Any]:
        """The file's object, which is empty if there is no such file."""
        text = self.read_text(name)
        try:
            value = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self.damaged(name, one_line(error)) from error
        if not isinstance(value, dict):
            raise self.damaged(name, "it is not a JSON object")
        return value

    def weights(self, *, pickled: bool = False) -> list[Path]:
        """The safetensors files, single or sharded. With `pickled`, PyTorch's own will do."""
        name = _PICKLED if pickled and self.is_pickled else _SAFETENSORS
        index = f"{name}.index.json"
        if single := self.find(name):
            return [single]
        if not self.find(index):
            self._refuse_packaging(name)
        shards = self.read_json(index).get("weight_map")
        if not isinstance(shards, dict) or not all(map(_is_inside, shards.values())):
            raise self.damaged(index, "its weight_map must name files in the model's folder")
        return [self.require(shard) for shard in sorted(set(shards.values()))]

    def damaged(self, name: str, cause: str) -> ModelError:
        remedy = "replace it" if self._folder else f"run `hf download --force-download {self.name}`"
        return ModelError(f"cannot read {name} of {self.name} ({cause}); {remedy}")

    def raise_if_unreachable(self) -> None:
        if self._unreachable:
            raise self._unreachable

    def _has_weights(self, name: str) -> bool:
        return bool(self.find(name) or self.find(f"{name}.index.json"))

    def _download(self, name: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(self.name, name))
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the client passes on its HTTP library's errors too
            # A mirror's 404 does not say what is missing. After the config, it is this file.
            if _status(error) != 404 or name == "config.json":
                self._unreachable = ModelError(_explain_download(self.name, name, error))
            return None

    def _listing(self) -> Collection[str]:
        try:
            return os.listdir(self._folder) if self._folder else hub.list_repo_files(self.name)
        except Exception:  # the listing only sharpens an error that is raised anyway
            return []

    def _refuse_packaging(self, missing: str) -> NoReturn:
        self.raise_if_unreachable()
        names = self._listing()
        suffixes = {PurePosixPath(name).suffix for name in names}
        if "adapter_config.json" in names:
            raise ModelError(
                f"{self.name} is a LoRA adapter, not a whole model; merge it into its base model "
                "with PEFT's merge_and_unload() and use that, or pass LLM the PEFT model"
            )
        if ".gguf" in suffixes and ".safetensors" not in suffixes:
            raise ModelError(f"{self.name} holds GGUF files, which are not read; {USE_ORIGINAL}")
        if missing == _SAFETENSORS and suffixes & {".bin", ".pt", ".pth"}:
            raise ModelError(
                f"{self.name} has only pickled weights, which are not read here; use the PyTorch "
                "back end, or save it again as safetensors with transformers' save_pretrained()"
            )
        raise ModelError(
            f"{self.name} has no {missing}; use a complete checkpoint, "
            "as transformers' save_pretrained() writes it"
        )


def _local_folder(model: str | os.PathLike[str]) -> Path | None:
    """The folder that `model` names, or None if it is to be looked for on the Hub."""
    name = os.fspath(model)
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return Path(path)
    if name.lower().endswith(".gguf"):
        raise ModelError(f"{name} is a GGUF file, which is not read; {USE_ORIGINAL}")
    if os.path.exists(path):
        raise ModelError(f"{name} is a file; give the model's folder, which holds config.json")
    try:
        validate_repo_id(model)  # type: ignore[arg-type]
    except ValueError:
        raise ModelError(
            f"there is no folder {name}; give a model's folder, or a Hub id such as owner/name"
        ) from None
    return None


def _is_inside(name: object) -> bool:
    return isinstance(name, str) and not os.path.isabs(name) and ".." not in Path(name).parts


def _status(error: Exception) -> int | None:
    return getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)


def _explain_download(model: str, name: str, error: Exception) -> str:
    if isinstance(error, hub_errors.GatedRepoError):
        return f"{model} is gated; accept its terms on huggingface.co and run `hf auth login`"
    if isinstance(error, hub_errors.RepositoryNotFoundError) or _status(error) in (401, 403, 404):
        return (
            f"{model} is neither a folder nor a model that the Hub will serve; "
            "check the name, or run `hf auth login` if it is private"
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
        return (
            f"cannot save {name} of {model} ({one_line(error)}); "
            "free some space, or set HF_HOME to another folder"
        )
    return (
        f"{name} of {model} is not in the local cache and the Hub cannot be reached; "
        "check the network and HF_HUB_OFFLINE, or give a local folder"
    )
