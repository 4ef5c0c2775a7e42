"""Finds a model's files in a folder or on the Hugging Face Hub."""

import errno
import json
import os
import re
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from draftline.checkpoint.reachability import LONG_WAIT, SHORT_WAIT, hub_answers
from draftline.checkpoint.remote import RemoteFile
from draftline.checkpoint.unrequested import announce
from draftline.errors import DraftlineError, ModelError, UsageError, one_line
from draftline.logger import log
from draftline.storage import cache_path, write_text

_SAFETENSORS, _PICKLED = "model.safetensors", "pytorch_model.bin"
_WEIGHTS = [f"{name}{end}" for name in (_SAFETENSORS, _PICKLED) for end in ("", ".index.json")]
_REVISION = re.compile(r"(?!/|.*\.\.)[^\s\0]+")  # it is also a path in the Hub's cache


class ModelFiles:
    """One model's files. Each is fetched when first asked for, so that a model that cannot run is
    refused before its weights are downloaded. Files already in the Hub's cache need no network.

    One file, the anchor, decides the commit, and every other file is taken from that commit.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        name: str | None = None,
        revision: str | None = None,
        *,
        anchor: str | None = "config.json",
    ) -> None:
        """With no `anchor`, it can only be listed until `pin` gives one."""
        source, self._wanted = split_revision(model, revision)
        self.name = name or os.fspath(model)
        self._folder = _local_folder(source)
        self.source = os.fspath(self._folder or source)
        self.revision: str | None = None
        """The Hub commit that the files come from."""
        self._unreachable: ModelError | None = None
        self._announced = False
        self._starts_cached = False
        """If so, a file that is not cached is likely to be one that the model lacks."""
        if anchor:
            self.pin(anchor)

    def pin(self, anchor: str) -> None:
        self._unreachable, self._starts_cached = None, self.is_cached(anchor)
        self.folder = self.require(anchor).parents[anchor.count("/")]
        """Where the files that have been fetched are."""
        if not self._folder:
            self.revision = self.folder.name

    def listing(self) -> Collection[str]:
        """The names of all its files, or none if they cannot be had."""
        if self._folder:
            return self.cached_listing()
        if not self._can_ask_for("the file"):
            return []
        try:
            return hub.list_repo_files(self.source, revision=self._pinned)
        except Exception as error:  # the client passes on its HTTP library's errors too
            self._unreachable = self._unreachable or ModelError(self._explain("the file", error))
            return []

    def pinned_listing(self) -> Collection[str]:
        """As `listing`, after `pin`. A commit never changes, so the Hub is asked only once."""
        kept = cache_path("listings", str(self.revision))
        with suppress(OSError, ValueError):
            return kept.read_text(encoding="utf-8").splitlines()
        if names := self.listing():
            with suppress(DraftlineError):
                write_text(kept, "\n".join(names))
        return names or self.cached_listing()

    def cached_listing(self) -> Collection[str]:
        """Those that are on this machine. Of a local folder, one level of subfolders counts."""
        if folder := self._folder:
            paths = [*folder.glob("*"), *folder.glob("*/*")]
            return [path.relative_to(folder).as_posix() for path in paths]
        return [
            file.file_path.relative_to(commit.snapshot_path).as_posix()
            for repo in cached_repositories()
            if repo.repo_id == self.source
            for commit in repo.revisions
            if (self._pinned or "main") in (commit.commit_hash, *commit.refs)
            for file in commit.files
        ]

    def holds_no_weights_but(self, name: str) -> bool:
        """Whether it has that file, and no model's weights. The Hub is asked only if nothing that
        tells is in the cache."""
        if any(map(self.is_cached, _WEIGHTS)):
            return False
        if self._folder or self.is_cached(name) or self.is_cached("config.json"):
            return bool(self.is_cached(name))
        names = self.listing()
        return name in names and not any(weights in names for weights in _WEIGHTS)

    @property
    def is_pickled(self) -> bool:
        return not self._has_weights(_SAFETENSORS) and self._has_weights(_PICKLED)

    def find(self, name: str) -> Path | None:
        """The file, or None if the model has none. Offline, a file not in the cache is absent."""
        if self._folder:
            return self._folder / name if (self._folder / name).is_file() else None
        cached = hub.try_to_load_from_cache(self.source, name, revision=self._pinned)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        return self._download(name) if self._can_ask_for(name) else None

    def require(self, name: str) -> Path:
        return self.find(name) or self._refuse_packaging(name)

    def remote(self, names: Sequence[str]) -> list[RemoteFile]:
        """Those files on the Hub, if any of them has yet to be downloaded and can be."""
        missing = [name for name in names if not self.is_cached(name)]
        if self._folder or not missing or not self._can_ask_for(missing[0]):
            return []
        files = [RemoteFile.at(self.source, name, self._pinned) for name in names]
        needed = sum(file.size for file in files if file.name in missing)
        cache = Path(hub.constants.HF_HUB_CACHE).absolute()
        free = shutil.disk_usage(next(filter(os.path.exists, (cache, *cache.parents)))).free
        begun = cache.glob(f"models--{self.source.replace('/', '--')}/blobs/*.incomplete")
        if needed > free + sum(path.stat().st_size for path in begun):
            raise ModelError(
                f"{self.name} needs {needed / 1e9:.1f} GB of disk, and {free / 1e9:.1f} GB is free "
                f"in {cache}; free some space, or set HF_HOME to another folder"
            )
        return files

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
        return ModelError(f"cannot read {name} of {self.name} ({cause}); {self.remedy()}")

    def remedy(self, *names: str) -> str:
        """For damage to those files, or to any."""
        subject = " ".join([self.source, *names])
        download = f"hf download --force-download {subject} --revision {self._pinned or 'main'}"
        return "replace it" if self._folder else f"run `{download}`"

    def raise_if_unreachable(self) -> None:
        if self._unreachable:
            raise self._unreachable

    @property
    def _pinned(self) -> str | None:
        return self.revision or self._wanted

    def is_cached(self, name: str) -> bool:
        if self._folder:
            return (self._folder / name).is_file()
        return isinstance(hub.try_to_load_from_cache(self.source, name, revision=self._pinned), str)

    def _has_weights(self, name: str) -> bool:
        return bool(self.find(name) or self.find(f"{name}.index.json"))

    def _can_ask_for(self, name: str) -> bool:
        seconds = SHORT_WAIT if self._starts_cached else LONG_WAIT
        if not self._unreachable and not hub_answers(seconds):
            self._unreachable = ModelError(self._explain(name, ConnectionError()))
        return not self._unreachable

    def _download(self, name: str) -> Path | None:
        is_weights = name.endswith((".safetensors", ".bin", ".gguf"))
        if is_weights and announce(self.source, name, self._pinned):
            self._announced = True
        elif name in (_SAFETENSORS, _PICKLED) and not self._announced:
            if not any(path.suffix in (".safetensors", ".bin") for path in self.folder.iterdir()):
                log.info("downloading the weights of %s", self.source)
            self._announced = True
        elif name.endswith(".gguf"):
            log.info("downloading %s of %s", name, self.source)
        try:
            return Path(hub.hf_hub_download(self.source, name, revision=self._pinned))
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the client passes on its HTTP library's errors too
            # A mirror's 404 does not say what is missing. After the anchor, it is this file.
            no_revision = isinstance(error, hub_errors.RevisionNotFoundError)
            if no_revision or _status(error) != 404 or not self.revision:
                self._unreachable = ModelError(self._explain(name, error))
            return None

    def _explain(self, name: str, error: Exception) -> str:
        model, status = self.source, _status(error)
        if isinstance(error, hub_errors.GatedRepoError):
            return f"{model} is gated; accept its terms on huggingface.co and run `hf auth login`"
        if isinstance(error, hub_errors.RevisionNotFoundError) and self.revision:
            return (
                f"{model} is partly cached at commit {self.revision}, which the Hub no longer has; "
                f"run `hf download {model} --revision {self._wanted or 'main'}`"
            )
        no_repository = isinstance(error, hub_errors.RepositoryNotFoundError)
        if self._wanted and status == 404 and not no_repository:
            return (
                f"the Hub has no revision {self._wanted} of {model}; "
                "give one of its branches, tags or commits"
            )
        if no_repository or status in (401, 403, 404):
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
            f"{name} of {model}{f'@{self._wanted}' if self._wanted else ''} is not in the local "
            "cache and the Hub cannot be reached; check the network and HF_HUB_OFFLINE, or give a "
            "local folder"
        )

    def _refuse_packaging(self, missing: str) -> NoReturn:
        self.raise_if_unreachable()
        names = self.listing()
        suffixes = {PurePosixPath(name).suffix for name in names}
        if missing.startswith("adapter_"):
            raise ModelError(
                f"{self.name} has no {missing}; give an adapter as PEFT's save_pretrained() "
                "writes it"
            )
        if missing.endswith(".gguf"):
            raise ModelError(f"{self.name} lacks its part {missing}; get all of its parts")
        if ".gguf" in suffixes and ".safetensors" not in suffixes:
            raise ModelError(
                f"{self.name} holds GGUF files; choose one, as in {self.source}:Q4_K_M"
            )
        if missing == _SAFETENSORS and suffixes & {".bin", ".pt", ".pth"}:
            raise ModelError(
                f"{self.name} has only pickled weights, which are not read here; use the PyTorch "
                "back end, or save it again as safetensors with transformers' save_pretrained()"
            )
        raise ModelError(
            f"{self.name} has no {missing}; use a complete checkpoint, "
            "as transformers' save_pretrained() writes it"
        )


def split_revision(model: Any, revision: str | None = None) -> tuple[Any, str | None]:
    """The Hub id or folder, and the revision that `ID@revision` or `revision` asks for."""
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise UsageError(f"a model must be a Hub id or a folder, not {model!r}")
    if isinstance(model, str) and "@" in model[1:] and not _exists(model):
        # A Hub id holds no @, but the path of a folder may.
        split = model.rpartition if _exists(model.rpartition("@")[0]) else model.partition
        source, _, inline = split("@")
        if _exists(source) or is_hub_id(without_host(source).partition(":")[0]):
            if revision not in (None, inline):
                raise UsageError(f"{model} and the revision {revision} disagree; give only one")
            model, revision = source, inline
    if revision is None:
        return model, None
    if not isinstance(revision, str) or not _REVISION.fullmatch(revision):
        raise UsageError(f"a revision must be a branch, tag or commit, not {revision!r:.60}")
    if _exists(model):
        raise UsageError(
            f"{model} is on this machine, and only models on the Hub have revisions; "
            f"leave out the revision {revision}"
        )
    return model, revision


def without_host(name: str) -> str:
    """Ollama and llama.cpp take a Hub id with the Hub's host in front."""
    return re.sub(r"^(hf|huggingface)\.co/", "", name)


def cached_repositories() -> list[hub.CachedRepoInfo]:
    try:
        repos = hub.scan_cache_dir(hub.constants.HF_HUB_CACHE).repos
    except (hub.CacheNotFound, OSError, ValueError):
        return []
    return [repo for repo in repos if repo.repo_type == "model"]


def is_obtainable(model: str) -> bool:
    """Whether it is on this machine, at least in part, or can be fetched without a wait."""
    return ModelFiles(model, anchor=None).is_cached("config.json") or hub_answers(SHORT_WAIT)


def _exists(path: str | os.PathLike[str]) -> bool:
    return os.path.exists(os.path.expanduser(path))


def is_hub_id(name: Any) -> bool:
    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return True


def _local_folder(model: str | os.PathLike[str]) -> Path | None:
    """The folder that `model` names, or None if it is to be looked for on the Hub."""
    name = os.fspath(model)
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return Path(path)
    if os.path.exists(path):
        raise ModelError(f"{name} is a file; give the folder that holds it and its config")
    if not is_hub_id(model):
        raise ModelError(
            f"there is no folder {name}; give a model's folder, or a Hub id such as owner/name"
        )
    return None


def _is_inside(name: object) -> bool:
    return isinstance(name, str) and not Path(name).anchor and ".." not in Path(name).parts


def _status(error: Exception) -> int | None:
    return getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
