"""`draftline models`"""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from draftline.errors import DraftlineError, ModelError

_CACHES = {
    "weights": "Quantised weights",
    "converted": "Heads converted to safetensors",
    "skip": "Searches for layers to skip",
    "digests": "Hashes of weights",
    "listings": "Lists of files on the Hub",
}


def models(
    clear_caches: Annotated[
        bool, typer.Option("--clear-caches", help="Remove draftline's caches. No model is removed.")
    ] = False,
) -> None:
    """List the models on this machine, and draftline's caches."""
    from draftline.cli import display
    from draftline.storage import cache_path, writing

    caches = {name: _folder_bytes(cache_path(name)) for name in _CACHES}
    if clear_caches:
        for folder in filter(Path.exists, map(cache_path, _CACHES)):
            with writing(folder):
                shutil.rmtree(folder)
        return display.note(f"cleared {_size(sum(caches.values()))} from {cache_path()}")
    rows = [(name, "Hub cache", _size(size)) for name, size in sorted(_downloaded())]
    rows += [(name, "Ollama", _size(size)) for name, size in _in_ollama()]
    display.print_table(["Model, for --model", "In", "Size"], rows)
    kept = [(_CACHES[name], _size(size)) for name, size in caches.items() if size]
    if kept:
        display.print_table([f"In {cache_path()}", "Size"], kept)
        display.note("--clear-caches removes these; each is made again when it is needed")


def _downloaded() -> Iterator[tuple[str, int]]:
    from draftline.checkpoint.files import cached_repositories

    for repo in cached_repositories():
        files = {
            file.file_path.relative_to(commit.snapshot_path).as_posix(): file.size_on_disk
            for commit in repo.revisions
            for file in commit.files
        }
        ggufs = {name: size for name, size in files.items() if name.endswith(".gguf")}
        yield from ((f"{repo.repo_id}:{name}", size) for name, size in ggufs.items())
        if any(name.endswith((".safetensors", ".bin")) for name in files):
            yield repo.repo_id, repo.size_on_disk - sum(ggufs.values())


def _in_ollama() -> Iterator[tuple[str, int]]:
    from draftline.checkpoint.gguf import ollama
    from draftline.logger import log

    with suppress(ModelError):  # there is no store
        for name, manifest in ollama.manifests_by_name().items():
            try:
                yield (source := ollama.PREFIX + name), ollama.read_model(source, manifest).size
            except DraftlineError as error:
                log.warning("%s", error)


def _folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _size(nbytes: int) -> str:
    from rich.filesize import decimal

    return decimal(nbytes)
