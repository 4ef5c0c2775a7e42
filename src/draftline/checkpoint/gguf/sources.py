"""Finds the GGUF file that a user names: a path, `REPO:QUANT` or `ollama:NAME:TAG`."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from draftline.checkpoint.files import ModelFiles, is_hub_id, split_revision, without_host
from draftline.checkpoint.gguf import ollama
from draftline.checkpoint.gguf.header import MAGIC
from draftline.checkpoint.gguf.names import (
    USUAL_QUANT,
    by_file_name,
    by_quant,
    drafter_for,
    first_parts,
    is_drafter,
    parts_of,
    quant_of,
)
from draftline.checkpoint.identity import WeightFile
from draftline.checkpoint.modelfile import Modelfile
from draftline.checkpoint.remote import NoRangesError
from draftline.checkpoint.tensors import File
from draftline.errors import ModelError, UsageError
from draftline.logger import log


@dataclass(frozen=True)
class GgufSource:
    name: str
    files: Sequence[File]
    """Several, if it is split."""
    remedy: str = "download or copy it again"
    """For a damaged file."""
    revision: str | None = None
    download: Callable[[], "GgufSource"] | None = None
    """Set while the files are on the Hub alone."""
    find_draft: Callable[[], str | None] = lambda: None
    """Returns the source of a drafter that was published with it."""
    modelfile: Modelfile = field(default_factory=Modelfile)
    go_template: str | None = None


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
        return _from_ollama(name, source)
    if is_hub_id(plain := without_host(source).removesuffix(":latest")) and plain != source:
        if not (found := _from_repository(name, plain, None, revision)):
            raise ModelError(f"{plain} is not a repository of GGUF files; name it without hf.co/")
        return found
    repository, _, quant = without_host(source).rpartition(":")
    is_drive = os.path.splitdrive(source)[0] == f"{repository}:"
    is_repository = is_hub_id(repository) or os.path.isdir(os.path.expanduser(repository))
    if quant and is_repository and not is_drive:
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


def _from_ollama(name: str, source: str) -> GgufSource:
    model = ollama.find_model(source)
    return GgufSource(
        name,
        [*map(WeightFile.at, model.parts)],
        ollama.remedy_for(source),
        find_draft=lambda: str(model.draft) if model.draft else None,
        modelfile=model.modelfile,
        go_template=model.go_template,
    )


def _local(name: str, path: Path) -> GgufSource:
    paths = [path.with_name(part) for part in parts_of(path.name)]
    if missing := [part for part in paths if not part.is_file()]:
        raise ModelError(
            f"{name} is one of {len(paths)} parts, and {missing[0].name} is not beside it; "
            "put them all in one folder"
        )
    # A large model's parts are published in a folder that is named after their type.
    is_nested = path.parent.name.upper() == quant_of(path.name)
    folder = path.absolute().parents[is_nested]

    def find_draft() -> str | None:
        names = ModelFiles(folder, anchor=None).cached_listing()
        draft = drafter_for(path.name, names, is_one_repository=False)
        return draft and str(folder / draft)

    return GgufSource(name, [*map(WeightFile.at, paths)], find_draft=find_draft)


def _from_repository(
    name: str, repository: str | Path, quant: str | None, revision: str | None
) -> GgufSource | None:
    """A folder, or a model on the Hub. With no `quant`, None unless GGUF is all that it has."""
    files = ModelFiles(repository, name, revision, anchor=None)
    names = files.cached_listing()
    cached = _matching(names, quant or USUAL_QUANT)
    # A drafter in the cache says nothing of whether the Hub has a model of that type.
    is_cached = len(cached) == 1 and (cached[0] == quant or not is_drafter(cached[0]))
    if not is_cached and not _has_other_weights(names):
        names = files.listing() or names
    if not quant and (_has_other_weights(names) or not _choices(names)):
        if without_host(name) != name:
            files.raise_if_unreachable()
        return None
    found = _matching(names, quant or USUAL_QUANT) or ([] if quant else _choices(names))
    if len(found) != 1:
        files.raise_if_unreachable()
        raise _no_one_file(files.source, quant, found or _choices(names), bool(found and quant))
    if not quant:
        log.info("using %s of %s", found[0], files.source)
    parts = parts_of(found[0])

    def find_draft() -> str | None:
        listed = files.pinned_listing() if files.revision else names
        draft = drafter_for(found[0], listed, is_one_repository=not os.path.isdir(files.source))
        return draft and f"{files.source}:{draft}{f'@{revision}' if revision else ''}"

    def download() -> GgufSource:
        files.pin(parts[0])
        local = [WeightFile.at(files.require(part)) for part in parts]
        return GgufSource(name, local, files.remedy(*parts), files.revision, find_draft=find_draft)

    with suppress(NoRangesError):
        if remote := files.remote(parts):
            remedy = "use another file of the model"
            return GgufSource(name, remote, remedy, download=download, find_draft=find_draft)
    return download()


def _has_other_weights(names: Collection[str]) -> bool:
    return any(name.endswith((".safetensors", ".bin")) and "/" not in name for name in names)


def _choices(names: Collection[str]) -> list[str]:
    """The models or, in a repository of drafters alone, those."""
    files = first_parts(names)
    return [name for name in files if not is_drafter(name)] or files


def _matching(names: Collection[str], quant: str) -> list[str]:
    """`quant` may be a file's name too."""
    return by_file_name(first_parts(names), quant) or by_quant(_choices(names), quant)


def _no_one_file(source: str, quant: str | None, names: list[str], by_name: bool) -> ModelError:
    if not names:
        return ModelError(f"{source} has no GGUF file; leave out :{quant}, or name one that has")
    quants = list(map(quant_of, names))
    choices = names if by_name or len(set(quants)) < len(names) else quants
    cause = f"no file for {quant}" if quant and not by_name else "several GGUF files"
    return ModelError(
        f"{source} has {cause}; write {source}:CHOICE, with one of {', '.join(choices):.600}"
    )
