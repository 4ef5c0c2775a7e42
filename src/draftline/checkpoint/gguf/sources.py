"""Finds the GGUF file that a user names: a path, `REPO:QUANT` or `ollama:NAME:TAG`."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from draftline.checkpoint.files import ModelFiles, is_hub_id, split_revision
from draftline.checkpoint.gguf import ollama
from draftline.checkpoint.gguf.header import MAGIC
from draftline.errors import ModelError, UsageError
from draftline.logger import log

USUAL_QUANT = "Q4_K_M"

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"mmproj|imatrix(\.gguf|_)|^\._", re.IGNORECASE)
_QUANT = re.compile(r"(?<![^-._/])(UD-)?([IT]?Q\d\w*|B?FP?(16|32)|MXFP4\w*)", re.IGNORECASE)


@dataclass(frozen=True)
class GgufSource:
    name: str
    paths: list[Path]
    """A split file's parts, in order."""
    remedy: str = "download or copy it again"
    """For a damaged file."""
    revision: str | None = None


def find_gguf(model: str | os.PathLike[str], revision: str | None) -> GgufSource | None:
    """None if `model` names anything else."""
    name, (source, revision) = os.fspath(model), split_revision(model, revision)
    source = os.fspath(source)
    path = Path(os.path.expanduser(source))
    if os.path.isfile(path):
        return _local(name, path) if _is_gguf(path) else None
    if os.path.isdir(path):
        return _from_repository(name, path, None, None)
    if isinstance(model, str) and source.startswith(ollama.PREFIX):
        if revision:
            raise UsageError(f"{name} has a tag and no revision; leave out the revision {revision}")
        blob, remedy = ollama.find_blob(source)
        return GgufSource(name, [blob], remedy)
    repository, _, quant = source.removeprefix("hf.co/").rpartition(":")
    if quant and (is_hub_id(repository) or os.path.isdir(os.path.expanduser(repository))):
        return _from_repository(name, repository, quant, revision)
    if source.lower().endswith(".gguf") and not (is_hub_id(model) and "/" in source):
        raise ModelError(f"there is no file {source}; check the path, or give REPO:QUANT")
    # Only such a name is worth asking the Hub for a list of its files.
    if "gguf" in source.lower() and is_hub_id(model if revision is None else source):
        return _from_repository(name, source, None, revision)
    return None


def _is_gguf(path: Path) -> bool:
    if path.suffix.lower() == ".gguf":
        return True
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def _local(name: str, path: Path) -> GgufSource:
    paths = [path.with_name(part) for part in _parts(path.name)]
    if missing := [part for part in paths if not part.is_file()]:
        raise ModelError(
            f"{name} is one of {len(paths)} parts, and {missing[0].name} is not beside it; "
            "put them all in one folder"
        )
    return GgufSource(name, paths)


def _parts(name: str) -> list[str]:
    if not (part := _PART.fullmatch(name)) or not int(part[3]):
        return [name]
    indices = range(1, int(part[3]) + 1)
    return [f"{part[1]}-{index:05}-of-{part[3]}{name[-5:]}" for index in indices]


def _from_repository(
    name: str, repository: str | Path, quant: str | None, revision: str | None
) -> GgufSource | None:
    """A folder, or a model on the Hub. With no `quant`, None unless GGUF is all that it has."""
    files = ModelFiles(repository, name, revision, anchor=None)
    names = files.cached_listing()
    is_cached = len(_matching(_models(names), quant or USUAL_QUANT)) == 1
    if not is_cached and not _has_other_weights(names):
        names = files.listing() or names
    if not quant and (_has_other_weights(names) or not _models(names)):
        return None
    models = _models(names)
    found = _matching(models, quant or USUAL_QUANT) or ([] if quant else models)
    if len(found) != 1:
        files.raise_if_unreachable()
        raise _no_one_file(files.source, quant, found or models, bool(found and quant))
    if not quant:
        log.info("using %s of %s", found[0], files.source)
    files.pin(found[0])
    paths = [files.require(part) for part in _parts(found[0])]
    return GgufSource(name, paths, files.remedy(*_parts(found[0])), files.revision)


def _has_other_weights(names: Collection[str]) -> bool:
    return any(name.endswith((".safetensors", ".bin")) and "/" not in name for name in names)


def _models(names: Collection[str]) -> list[str]:
    """Each one's first part."""
    return sorted(
        name
        for name in names
        if name.lower().endswith(".gguf")
        and not _NOT_A_MODEL.search(PurePosixPath(name).name)
        and _parts(name)[0] == name
    )


def _quant_of(name: str) -> str:
    quants = [match[0].upper() for match in _QUANT.finditer(name)]
    return quants[-1] if quants else name


def _matching(names: list[str], quant: str) -> list[str]:
    """`quant` may be a file's name too, and may leave out the prefix UD-."""
    return (
        [name for name in names if quant in (name, PurePosixPath(name).name)]
        or [name for name in names if _quant_of(name) == quant.upper()]
        or [name for name in names if _quant_of(name) == f"UD-{quant.upper()}"]
    )


def _no_one_file(source: str, quant: str | None, names: list[str], by_name: bool) -> ModelError:
    if not names:
        return ModelError(f"{source} has no GGUF file; leave out :{quant}, or name one that has")
    quants = list(map(_quant_of, names))
    choices = names if by_name or len(set(quants)) < len(names) else quants
    cause = f"no file for {quant}" if quant and not by_name else "several GGUF files"
    return ModelError(
        f"{source} has {cause}; write {source}:CHOICE, with one of {', '.join(choices):.600}"
    )
