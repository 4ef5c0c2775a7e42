"""The names that clients may ask for, and the model behind each."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from draftline.checkpoint.gguf import ollama
from draftline.errors import ModelError
from draftline.server.errors import ApiError


@dataclass(frozen=True)
class Entry:
    """Entries are equal if they stand for the same model."""

    name: str = field(compare=False)
    source: str
    manifest: Path | None = field(default=None, compare=False)
    modified: float = 0
    """The manifest's time, so that a model that is pulled or created again is loaded again."""


class Catalogue:
    def __init__(self, sources: Mapping[str, str], *, with_store: bool = False) -> None:
        """`sources` are by name. Ollama's store is listed afresh for each request."""
        self._sources, self.with_store = sources, with_store

    def entries(self) -> list[Entry]:
        stored: dict[str, Path] = {}
        if self.with_store or any(map(_is_ollamas, self._sources.values())):
            with suppress(ModelError):
                stored = ollama.manifests_by_name()
        sources = dict(self._sources)
        if self.with_store:
            sources |= {name: ollama.PREFIX + name for name in stored if name not in sources}
        manifests, entries = {_key(name): path for name, path in stored.items()}, []
        for name, source in sources.items():
            path = manifests.get(_key(source)) if _is_ollamas(source) else None
            with suppress(OSError):  # it has just been removed
                entries.append(Entry(name, source, path, path.stat().st_mtime if path else 0))
        return entries

    def find(self, name: str | None) -> Entry:
        """With no name, the first. The entry has the name as the client spelled it."""
        entries = self.entries()
        for entry in sorted(entries, key=lambda entry: entry.name != name):
            if not name or _key(name) == _key(entry.name):
                return replace(entry, name=name or entry.name)
        names = ", ".join(entry.name for entry in entries) or "one that is added to the store"
        message = f"the model {name or '':.200} is not served here; ask for {names:.500}"
        raise ApiError(404, message, "model", "model_not_found")


def _is_ollamas(source: str) -> bool:
    return source.startswith(ollama.PREFIX)


def _key(name: str) -> str:
    """Ollama's clients may leave out the tag `latest`, and case does not count for them."""
    return name.removeprefix(ollama.PREFIX).lower().removesuffix(":latest")
