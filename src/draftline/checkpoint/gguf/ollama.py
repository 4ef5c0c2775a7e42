"""Finds a model in Ollama's store, which is only ever read."""

import json
import os
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftline.checkpoint.modelfile import Modelfile
from draftline.errors import ModelError, one_line

PREFIX = "ollama:"

_STORES = ["~/.ollama/models"]
if sys.platform == "linux":
    _STORES.append("/usr/share/ollama/.ollama/models")  # the service's
_MANIFESTS = ("manifests-v2", "manifests")  # the newer first
_LAYER = "application/vnd.ollama.image."
_RUNNERS = ("llamacpp", "ggml")  # whose files are GGUF, as Ollama prefers them
_MAX_JSON = 16 << 20  # bytes, of any blob but weights
_BARE_PROMPT = re.compile(r"\s*({{-?\s*\.Prompt\s*-?}})?\s*")  # a base model's template


@dataclass(frozen=True)
class OllamaModel:
    parts: list[Path]
    modelfile: Modelfile
    go_template: str | None
    """Or the name of the renderer that stands for one. It is None for a base model."""
    draft: Path | None
    config: dict[str, Any]
    """What Ollama noted of it, such as its family."""
    parameters: dict[str, Any]
    texts: dict[str, str]
    """Its system message, template and licence, under Ollama's names."""
    size: int


def remedy_for(source: str) -> str:
    """For a damaged blob, which `ollama pull` alone would keep."""
    name = source.removeprefix(PREFIX)
    return f"run `ollama rm {name}` and `ollama pull {name}`"


def find_model(source: str) -> OllamaModel:
    """For `ollama:[HOST/][NAMESPACE/]NAME[:TAG]`."""
    return read_model(source, _manifest(source.removeprefix(PREFIX)))


def manifests_by_name() -> dict[str, Path]:
    """Every model of the store, as `ollama list` names it."""
    found: dict[str, Path] = {}
    for path in _manifests():
        found.setdefault(_short_name(path), path)
    return found


def read_model(source: str, path: Path) -> OllamaModel:
    try:
        return _read(source, path.parents[4] / "blobs", json.loads(_text(path)))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ModelError(
            f"cannot read the manifest {path} ({one_line(error)}); {remedy_for(source)}"
        ) from error


def _read(source: str, blobs: Path, manifest: Any) -> OllamaModel:
    manifest = _with_gguf(manifest, blobs)
    layers = defaultdict[str, list[Path]](list)
    for layer in manifest.get("layers") or ():
        if path := _blob(blobs, layer):
            layers[layer["mediaType"].removeprefix(_LAYER)].append(path)
    if not layers["model"]:
        raise ModelError(f"{source} has no GGUF file on this machine; name a model that has one")
    if layers["adapter"]:
        raise ModelError(
            f"{source} has a LoRA adapter in GGUF, which is not read; "
            "name its base model, and give the PEFT adapter with --lora"
        )
    if not all(map(os.path.isfile, layers["model"] + layers["draft"])):
        raise ModelError(f"the weights of {source} are missing from {blobs}; {remedy_for(source)}")

    def text(kind: str, default: str = "") -> str:
        return _text(layers[kind][-1]) if layers[kind] else default

    config_path = _blob(blobs, manifest.get("config") or {})
    config = json.loads(_text(config_path)) if config_path else {}
    template = str(config.get("renderer") or text("template") or text("prompt"))
    messages, parameters = json.loads(text("messages", "[]")), json.loads(text("params", "{}"))
    return OllamaModel(
        [*dict.fromkeys(layers["model"])],
        Modelfile.of(source, text("system"), messages, parameters or {}),
        None if _BARE_PROMPT.fullmatch(template) else template,
        next(iter(layers["draft"]), None),
        config,
        parameters or {},
        {kind: text(kind) for kind in ("system", "template", "license") if layers[kind]},
        sum(entry.get("size", 0) for entry in (manifest.get("config") or {}, *manifest["layers"])),
    )


def _with_gguf(manifest: Any, blobs: Path) -> Any:
    """A name may list a manifest for each runner, of which only some were downloaded."""
    entries = manifest.get("manifests") or ()
    for runner in (*_RUNNERS, None):
        for entry in (entry for entry in entries if entry.get("runner") == runner):
            if entry.get("layers"):
                return entry
            if (path := _blob(blobs, entry)) and os.path.isfile(path):
                return json.loads(_text(path))
    return manifest


def _blob(blobs: Path, entry: Any) -> Path | None:
    digest = re.fullmatch(r"sha256[:-]([0-9a-f]{64})", entry.get("digest") or "")
    return blobs / f"sha256-{digest[1]}" if digest else None


def _text(path: Path) -> str:
    if path.stat().st_size > _MAX_JSON:
        raise ValueError(f"{path.name} has over {_MAX_JSON >> 20} MiB")
    return path.read_bytes().decode("utf-8-sig")


def _manifests() -> list[Path]:
    """They lie at FOLDER/HOST/NAMESPACE/NAME/TAG."""
    given = os.environ.get("OLLAMA_MODELS")
    stores = [Path(os.path.expanduser(store)) for store in ([given] if given else _STORES)]
    folders = [store / part for store in stores for part in _MANIFESTS]
    if not (folders := [*filter(os.path.isdir, folders)]):
        raise ModelError(
            f"there is no Ollama store that can be read in {given or _STORES[0]}; "
            "set OLLAMA_MODELS to the folder that holds manifests and blobs"
        )
    return [path for folder in folders for path in sorted(folder.glob("*/*/*/[!.]*"))]


def _manifest(name: str) -> Path:
    """Case does not count."""
    manifests = _manifests()
    *places, last = _normalised(name).split("/")
    model, _, tag = last.partition(":")
    wanted = [*(places or ["library"]), model, tag or "latest"]
    for path in manifests:
        if [*map(_normalised, path.parts[-len(wanted) :])] == wanted:
            return path
    others = ", ".join(dict.fromkeys(map(_short_name, manifests))) or "none"
    place = f" in {manifests[0].parents[4]}" if manifests else ""
    raise ModelError(
        f"Ollama's store{place} has no {name} (it has {others:.400}); run `ollama pull {name}`"
    )


def _normalised(name: str) -> str:
    """The newer folder spells hosts in its own way."""
    return name.lower().replace("%3a", ":").replace("registry.ollama.ai", "ollama.com")


def _short_name(manifest: Path) -> str:
    host, namespace, model, tag = manifest.parts[-4:]
    name = f"{_normalised(host)}/{namespace}/{model}:{tag}"
    return name.removeprefix("ollama.com/library/").removeprefix("ollama.com/")
