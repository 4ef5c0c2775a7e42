"""Turns the `draft` argument into drafters. A new method is a row in one of the two tables."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from draftline.backends.model import Model
from draftline.backends.selection import Target
from draftline.checkpoint.files import is_obtainable
from draftline.checkpoint.protocol import Checkpoint
from draftline.checkpoint.unrequested import unrequested
from draftline.errors import ModelError, UsageError
from draftline.extras import is_module
from draftline.logger import log
from draftline.models.heads.assistant import Assistant
from draftline.models.heads.dflash import DFlash, DFlash2, DSpark
from draftline.models.heads.eagle import Eagle
from draftline.models.heads.exit_adapter import ExitAdapter
from draftline.models.heads.medusa import Medusa
from draftline.models.heads.registry import read_head
from draftline.spec_decode.base import BaseDrafter
from draftline.spec_decode.drafters import draft_model, self_speculative, user
from draftline.spec_decode.drafters.assistant import AssistantDrafter
from draftline.spec_decode.drafters.cross_tokenizer import CrossTokenizerDrafter
from draftline.spec_decode.drafters.dflash import DFlashDrafter
from draftline.spec_decode.drafters.dflash2 import DFlash2Drafter
from draftline.spec_decode.drafters.dspark import DSparkDrafter
from draftline.spec_decode.drafters.eagle import EagleDrafter, load_mtp
from draftline.spec_decode.drafters.early_exit import EarlyExitDrafter
from draftline.spec_decode.drafters.learned import LearnedDrafter
from draftline.spec_decode.drafters.lookup import LookupDrafter
from draftline.spec_decode.drafters.medusa import MedusaDrafter
from draftline.spec_decode.protocol import Drafter
from draftline.spec_decode.siblings import draft_models_for, share_vocabulary, shipped_head

_One = str | os.PathLike[str] | Drafter
Draft = _One | Sequence[_One] | None

IMPORT_PATH = re.compile(r"[\w.]+:[\w.]+(?s:\(.*)?")


class _Method(NamedTuple):
    pattern: str
    load: Callable[[str, Target], BaseDrafter]
    is_folder: Callable[[str], bool] = os.path.isdir
    """Whether a name that matches means a local checkpoint all the same."""


def _holds_a_model(name: str) -> bool:
    return os.path.isfile(f"{name}/config.json")


# The first match wins. A class in a module named `exit`, `self` or `ollama` has a capital, and
# falls through.
_BY_NAME = (
    _Method(
        "lookup",
        lambda name, target: LookupDrafter(target.checkpoint.tokenizer),
        lambda name: False,
    ),
    _Method("learned", lambda name, target: LearnedDrafter(), _holds_a_model),
    _Method("mtp", load_mtp, _holds_a_model),
    _Method("skip", self_speculative.load_skip, _holds_a_model),
    _Method("exit:[^A-Z]{0,9}", self_speculative.load_early_exit),
    _Method("self:[^A-Z]*", draft_model.load_quantised_copy),
    _Method(
        "ollama:[^A-Z].*", lambda name, target: _load_model(target.selector.open(name), target)
    ),
    _Method(IMPORT_PATH.pattern, lambda name, target: _from_object(user.instantiate(name), target)),
)
_BY_HEAD: Mapping[type, Callable[[str, str | None, Any, Target], BaseDrafter]] = {
    Assistant: AssistantDrafter,
    DFlash: DFlashDrafter,
    DFlash2: DFlash2Drafter,
    DSpark: DSparkDrafter,
    ExitAdapter: EarlyExitDrafter,
    Eagle: EagleDrafter,
    Medusa: MedusaDrafter,
}


def load_drafters(
    draft: Draft,
    target: Target,
    *,
    memory: Path | None = None,
    learns: bool = True,
    saves: bool = True,
) -> list[BaseDrafter]:
    """A `memory` file brings `learned` with it, and is only read unless it `saves`. `learns` says
    whether `auto` may choose `learned`."""
    entries = _entries(draft)
    if entries == ["none"]:
        return []
    if "none" in entries:
        raise UsageError("the draft none cannot be combined with others; drop it or them")
    if not target.model.info.supports_rollback:
        cause = f"{target.checkpoint.name} keeps a state that cannot be rewound after a wrong guess"
        if entries not in (["auto"], []) or memory:
            raise ModelError(f"{cause}, so it cannot take a draft; set the draft to none")
        log.info("%s, so it decodes plainly", cause)
        return []
    kept = [LearnedDrafter.from_file(memory, target.checkpoint, saves=saves)] if memory else []
    models, faults = list[BaseDrafter](), list[str]()
    if is_auto := "auto" in entries:
        with unrequested(f"to draft for {target.checkpoint.name}", "set the draft to lookup"):
            models, faults = _best_network(target, entries)
        # The weak guesses of `learned` pay only where further tokens are nearly free.
        has_experts = target.model.info.expert_density < 1
        entries += ["lookup", "learned"] if learns and not has_experts else ["lookup"]
    loaded = ["auto", *(drafter.name for drafter in (*models, *kept))]
    distinct = [entry for at, entry in enumerate(entries) if entry not in (*loaded, *entries[:at])]
    drafters = [*models, *(load_drafter(entry, target) for entry in distinct), *kept]
    names = ", ".join(drafter.name for drafter in drafters)
    if faults:
        log.warning("drafting with %s only: %s", names, faults[0])
    elif is_auto:
        log.info("drafting with %s", names)
    return drafters


def memory_path(memory: object, draft: Draft) -> Path | None:
    """Checked before the model loads."""
    if memory is None:
        return None
    if not isinstance(memory, str | os.PathLike) or not os.fspath(memory):
        raise UsageError(f"memory must be the path of a file, not {memory!r:.60}")
    if _entries(draft) == ["none"]:
        raise UsageError("memory is for the drafter learned, and the draft is none; drop one")
    return Path(os.path.expanduser(memory))


def _entries(draft: Draft) -> list[object]:
    if draft is None:
        return ["none"]
    return list(map(_unalias, draft if isinstance(draft, list | tuple) else [draft]))


def _unalias(entry: object) -> object:
    """`ngram` is vLLM's name for lookup."""
    return "lookup" if entry == "ngram" and not os.path.isdir("ngram") else entry


def load_drafter(entry: object, target: Target) -> BaseDrafter:
    entry = _unalias(entry)
    if isinstance(entry, str):
        method = next((method for method in _BY_NAME if re.fullmatch(method.pattern, entry)), None)
        if method and not method.is_folder(entry):
            return method.load(entry, target)
    if isinstance(entry, str | os.PathLike):
        return load_checkpoint(target.selector.open(entry), target)
    return _from_object(entry, target)


def load_checkpoint(checkpoint: Checkpoint, target: Target) -> BaseDrafter:
    return load_head(checkpoint, target) or _load_model(checkpoint, target)


def load_head(checkpoint: Checkpoint, target: Target) -> BaseDrafter | None:
    """None for an ordinary model."""
    if not (head := read_head(checkpoint, target.shape)):
        return None
    return _BY_HEAD[type(head)](checkpoint.name, checkpoint.revision, head, target)


def _from_object(entry: object, target: Target) -> BaseDrafter:
    if not is_module(entry) or hasattr(entry, "start"):
        return user.adapt(entry, target.checkpoint.tokenizer)
    # A model that does not say where it came from is taken to have the target's tokenizer.
    name, model, checkpoint = target.selector.adopt_draft(entry)
    return _model_drafter(name, None, model, checkpoint or target.checkpoint, target)


def _load_model(checkpoint: Checkpoint, target: Target) -> BaseDrafter:
    _ = checkpoint.tokenizer  # any fault shows before a download
    model = target.selector.load_draft(checkpoint, target)
    return _model_drafter(checkpoint.name, checkpoint.revision, model, checkpoint, target)


def _model_drafter(
    name: str, revision: str | None, model: Model, checkpoint: Checkpoint, target: Target
) -> BaseDrafter:
    if not model.info.supports_rollback:
        raise ModelError(
            f"{name} keeps a state that cannot be rewound after a wrong guess, so it cannot "
            "draft; use a model that has attention layers alone"
        )
    if share_vocabulary(target.checkpoint.tokenizer, checkpoint.tokenizer):
        return draft_model.ModelDrafter(name, revision, model, checkpoint.tokenizer)
    log.debug("%s has another tokenizer, so its drafts are translated through text", name)
    return CrossTokenizerDrafter(name, revision, model, checkpoint, target.checkpoint.tokenizer)


def _best_network(target: Target, entries: Sequence[object]) -> tuple[list[BaseDrafter], list[str]]:
    """The best one for `auto` that loads, if any does, and why those before it did not."""
    faults: list[str] = []
    beside, head = target.checkpoint.own_draft, shipped_head(target.checkpoint)
    for name in filter(
        None, [beside, head, *draft_models_for(target.checkpoint, target.model.info)]
    ):
        if any(isinstance(entry, str) and entry.startswith(f"{name}@") for entry in entries):
            break  # it is loaded at that revision
        try:
            if name == beside:
                return [load_checkpoint(target.selector.open(name), target)], faults
            if name != "mtp" and not is_obtainable(name):
                raise ModelError(f"{name} is not in the local cache and the Hub cannot be reached")
            if name == head:
                return [load_drafter(name, target)], faults
            return [_load_model(target.selector.open(name), target)], faults
        except ModelError as error:
            faults.append(str(error))
    return [], faults
