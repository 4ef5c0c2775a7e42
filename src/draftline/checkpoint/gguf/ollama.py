"""Finds a model in Ollama's store, which is only ever read."""

import json
import os
import re
from pathlib import Path

from draftline.errors import ModelError, one_line
from draftline.logger import log

PREFIX = "ollama:"

_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # a user's, and the service's
_LAYER = "application/vnd.ollama.image."


def find_blob(source: str) -> tuple[Path, str]:
    """The GGUF file for `ollama:[HOST/][NAMESPACE/]NAME[:TAG]`, and what mends it if damaged."""
    name = source.removeprefix(PREFIX)
    remedy = f"run `ollama rm {name}` and `ollama pull {name}`"
    path = _manifest(name)
    try:
        layers = {
            layer["mediaType"].removeprefix(_LAYER): layer["digest"]
            for layer in json.loads(path.read_bytes())["layers"] or ()
        }
        digest = re.fullmatch(r"sha256[:-]([0-9a-f]{64})", layers.get("model", ""))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ModelError(
            f"cannot read the manifest {path} ({one_line(error)}); {remedy}"
        ) from error
    if not digest:
        raise ModelError(f"{source} has no GGUF file on this machine; name a model that has one")
    if "adapter" in layers:
        raise ModelError(
            f"{source} has a LoRA adapter in GGUF, which is not read; "
            "name its base model, and give the PEFT adapter with --lora"
        )
    if "system" in layers:
        log.warning("the system message in the Modelfile of %s is not used", source)
    blob = path.parents[4] / "blobs" / f"sha256-{digest[1]}"
    if not os.path.isfile(blob):
        raise ModelError(f"the weights of {source} are missing from {blob.parent}; {remedy}")
    return blob, remedy


def _manifest(name: str) -> Path:
    """They lie at manifests/HOST/NAMESPACE/NAME/TAG. Case does not count."""
    given = os.environ.get("OLLAMA_MODELS")
    stores = [Path(os.path.expanduser(store)) for store in ([given] if given else _STORES)]
    stores = [store for store in stores if os.path.isdir(store / "manifests")]
    if not stores:
        raise ModelError(
            f"there is no Ollama store that can be read in {given or _STORES[0]}; "
            "set OLLAMA_MODELS to the folder that holds manifests and blobs"
        )
    manifests = [path for store in stores for path in sorted(store.glob("manifests/*/*/*/*"))]
    *places, last = name.lower().split("/")
    model, _, tag = last.partition(":")
    wanted = [*(places or ["library"]), model, tag or "latest"]
    for path in manifests:
        if [part.lower() for part in path.parts[-len(wanted) :]] == wanted:
            return path
    others = ", ".join(_short_name(path) for path in manifests) or "none"
    raise ModelError(
        f"Ollama's store in {stores[0]} has no {name} (it has {others:.400}); "
        f"run `ollama pull {name}`"
    )


def _short_name(manifest: Path) -> str:
    namespace, model, tag = manifest.parts[-3:]
    return f"{namespace}/{model}:{tag}".removeprefix("library/")
