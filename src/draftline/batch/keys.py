"""The hashes by which a rerun knows a row, and the model and flags that answered it."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from draftline.checkpoint.modelfile import Modelfile
from draftline.checkpoint.protocol import Checkpoint
from draftline.prompts.rows import Prompt
from draftline.text.encoding import read_text


def fingerprint(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def keyed(prompts: Sequence[Prompt]) -> dict[str, Prompt]:
    """A row is known by what it holds, so that mending or adding others does not move it."""
    seen, rows = Counter[str](), {}
    for prompt in prompts:
        content = fingerprint(prompt.record)
        seen[content] += 1
        rows[f"{content}-{seen[content]}"] = prompt
    return rows


def settings_of(model: str, weights: str, dtype: str, max_tokens: int, raw: bool) -> dict[str, str]:
    """Only what can change an answer, so that a later release's options change nothing."""
    names = {"model": model.rstrip("/"), "weights": weights, "dtype": dtype}
    return names | {"max_tokens": str(max_tokens), "raw": str(raw)}


def prompt_settings(chat_template: str | None, thinking: bool | None) -> dict[str, str]:
    """Those that are not at their defaults."""
    template = chat_template and read_text(Path(chat_template).expanduser())
    given = {"chat_template": template, "thinking": thinking}
    return {name: str(value) for name, value in given.items() if value is not None}


def api_settings(rows: Mapping[str, Prompt], given: Iterable[str]) -> dict[str, str]:
    """To an API request, a flag that is given at its default differs from one that is left out."""
    names = sorted(set(given) - {"speculate", "prediction"})
    return {"given": " ".join(names)} if any(row.is_api_request for row in rows.values()) else {}


def by_contents(
    settings: Mapping[str, str],
    checkpoint: Checkpoint,
    max_context: int | None,
    *,
    sampled: bool = False,
) -> str:
    """The model counts by its files, whatever it is called."""
    files = [hashlib.sha256(path.read_bytes()).hexdigest() for path in checkpoint.tokenizer_files()]
    config = dict(checkpoint.config.values), sorted(checkpoint.eos_token_ids)
    model: list[object] = [checkpoint.weights_digest(sampled=sampled), config, files]
    if checkpoint.modelfile != Modelfile():
        model.append(asdict(checkpoint.modelfile))
    return fingerprint({**settings, "model": model, "max_context": max_context})


def by_name(settings: Mapping[str, str]) -> set[str]:
    """What the first release may have stored, which knew a model only as it was spelled."""
    names = [name := settings["model"]]
    if os.path.isdir(path := os.path.expanduser(name)):
        names.append(os.path.abspath(path))
        with suppress(ValueError):  # it is on another drive
            names += [os.path.relpath(path), f"./{os.path.relpath(path)}"]
    return {fingerprint({**settings, "model": name}) for name in names}
