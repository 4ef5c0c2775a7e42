"""Describes models as Ollama's /api/tags and /api/show do, without loading them."""

import hashlib
import json
import math
from contextlib import suppress

from gguf import GGMLQuantizationType

from draftline.checkpoint.gguf import ollama
from draftline.checkpoint.gguf.header import HeaderError, read_header
from draftline.checkpoint.identity import WeightFile
from draftline.checkpoint.registry import open_checkpoint
from draftline.errors import DraftlineError, ModelError
from draftline.server.api.adapter import Json
from draftline.server.api.ollama import timestamp
from draftline.server.catalogue import Entry

_LONGEST_ARRAY = 5  # Ollama shows a longer one as null
_TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType}


def summary(entry: Entry) -> Json:
    """A model that is not from the store has no size here, and its digest is that of its name."""
    model, identity = None, entry.name.encode()
    if entry.manifest:
        with suppress(DraftlineError, OSError):  # a request for it will say what is wrong
            identity = entry.manifest.read_bytes()
            model = ollama.read_model(entry.source, entry.manifest)
    return {
        "name": entry.name,
        "model": entry.name,
        "modified_at": timestamp(entry.modified),
        "size": model.size if model else 0,
        "digest": hashlib.sha256(identity).hexdigest(),
        "details": _details(model.config if model else {}),
    }


def description(entry: Entry) -> Json:
    facts = _from_store(entry) if entry.manifest else _from_checkpoint(entry)
    return facts | {"modified_at": timestamp(entry.modified)}


def _details(config: Json) -> Json:
    names = {"format": "model_format", "family": "model_family"}
    names |= {"parameter_size": "model_type", "quantization_level": "file_type"}
    details = {name: config.get(key) or "" for name, key in names.items()}
    return details | {"parent_model": "", "families": config.get("model_families") or []}


def _capabilities(has_template: bool, thinks: bool) -> list[str]:
    return ["completion", *["tools"] * has_template, *["thinking"] * thinks]


def _from_checkpoint(entry: Entry) -> Json:
    checkpoint = open_checkpoint(entry.source)
    config, template = checkpoint.config, checkpoint.chat_template
    family = str(config.get("model_type"))
    info = {"general.architecture": family}
    return {
        "details": _details({"model_family": family, "model_families": [family]}),
        "model_info": info | {f"{family}.context_length": config.get("max_position_embeddings")},
        "capabilities": _capabilities(template.exists, template.mentions("think")),
    }


def _from_store(entry: Entry) -> Json:
    model = ollama.find_model(entry.source)
    try:
        headers = [read_header(WeightFile.at(part)) for part in model.parts]
    except HeaderError as error:
        remedy = ollama.remedy_for(entry.source)
        raise ModelError(f"cannot read {entry.name} ({error}); {remedy}") from error
    info = {
        key: None if _is_too_long(value) else value
        for key, value in headers[0].metadata.items()
        if key != "tokenizer.chat_template"
    }
    tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    info["general.parameter_count"] = sum(math.prod(tensor.shape) for tensor in tensors.values())
    template = f"{headers[0].metadata.get('tokenizer.chat_template', '')}{model.go_template or ''}"
    parameters = [
        f"{name} {json.dumps(value)}"
        for name, values in model.parameters.items()
        for value in (values if isinstance(values, list) else [values])
    ]
    lines = [f"FROM {entry.source.removeprefix(ollama.PREFIX)}"]
    lines += [f'{kind.upper()} """{text}"""' for kind, text in model.texts.items()]
    capabilities = _capabilities(bool(template), "think" in template.lower())
    return {
        "modelfile": "\n".join([*lines, *(f"PARAMETER {line}" for line in parameters), ""]),
        **({"parameters": "\n".join(parameters)} if parameters else {}),
        **model.texts,
        "details": _details(model.config),
        "model_info": info,
        "tensors": [
            {"name": name, "type": _TYPE_NAMES.get(tensor.type_number), "shape": tensor.shape[::-1]}
            for name, tensor in tensors.items()
        ],
        "capabilities": [] if any(key.endswith(".pooling_type") for key in info) else capabilities,
    }


def _is_too_long(value: object) -> bool:
    return isinstance(value, list) and len(value) > _LONGEST_ARRAY
