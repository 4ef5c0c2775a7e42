"""Turns the `draft` argument into drafters. A new method is a row in one of the two tables."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from draftline.backends.model import Model
from draftline.backends.selection import Target
from draftline.checkpoint.protocol import Checkpoint
from draftline.errors import ModelError, UsageError
from draftline.extras import is_module
from draftline.logger import log
from draftline.models.heads.eagle import Eagle
from draftline.models.heads.medusa import Medusa
from draftline.models.heads.registry import read_head
from draftline.spec_decode.base import BaseDrafter
from draftline.spec_decode.drafters import draft_model, self_speculative, user
from draftline.spec_decode.drafters.cross_tokenizer import CrossTokenizerDrafter
from draftline.spec_decode.drafters.eagle import EagleDrafter
from draftline.spec_decode.drafters.lookup import LookupDrafter
from draftline.spec_decode.drafters.medusa import MedusaDrafter
from draftline.spec_decode.protocol import Drafter
from draftline.spec_decode.siblings import share_vocabulary, sibling_of
from draftline.text.tokenizer import Tokenizer

_One = str | os.PathLike[str] | Drafter
Draft = _One | Sequence[_One] | None

IMPORT_PATH = re.compile(r"[\w.]+:[\w.]+")


class _Method(NamedTuple):
    pattern: str
    load: Callable[[str, Target], BaseDrafter]
    is_folder: Callable[[str], bool] = os.path.isdir
    """Whether a name that matches means a local checkpoint all the same."""


# The first match wins. A class in a module named `exit` or `self` has a capital, and falls through.
_BY_NAME = (
    _Method("lookup", lambda name, target: LookupDrafter(), lambda name: False),
    _Method("skip", self_speculative.load_skip, lambda name: os.path.isfile(f"{name}/config.json")),
    _Method("exit:[^A-Z]{0,9}", self_speculative.load_early_exit),
    _Method("self:[^A-Z]*", draft_model.load_quantised_copy),
    _Method(IMPORT_PATH.pattern, lambda name, target: _from_object(user.instantiate(name), target)),
)
_BY_HEAD: Mapping[type, Callable[[Checkpoint, Any, Target], BaseDrafter]] = {
    Eagle: EagleDrafter,
    Medusa: MedusaDrafter,
}


def load_drafters(draft: Draft, target: Target) -> list[BaseDrafter]:
    entries = list(map(_unalias, draft if isinstance(draft, list | tuple) else [draft]))
    if draft is None or entries == ["none"]:
        return []
    if "none" in entries:
        raise UsageError("the draft none cannot be combined with others; drop it or them")
    if not target.model.info.supports_rollback:
        cause = f"{target.checkpoint.name} keeps a state that cannot be rewound after a wrong guess"
        if entries not in (["auto"], []):
            raise ModelError(f"{cause}, so it cannot take a draft; set the draft to none")
        log.info("%s, so it decodes plainly", cause)
        return []
    drafters = []
    if "auto" in entries:
        drafters = _sibling(target, entries)
        loaded = ["auto", *(drafter.name for drafter in drafters)]
        entries = [entry for entry in (*entries, "lookup") if entry not in loaded]
    distinct = [entry for index, entry in enumerate(entries) if entry not in entries[:index]]
    return [*drafters, *(load_drafter(entry, target) for entry in distinct)]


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
    head = read_head(checkpoint, target.model.info)
    return _BY_HEAD[type(head)](checkpoint, head, target) if head else None


def _from_object(entry: object, target: Target) -> BaseDrafter:
    if not is_module(entry) or hasattr(entry, "start"):
        return user.adapt(entry)
    # A model that does not say where it came from is taken to have the target's tokenizer.
    name, model, checkpoint = target.selector.adopt_draft(entry)
    return _model_drafter(name, None, model, (checkpoint or target.checkpoint).tokenizer, target)


def _load_model(checkpoint: Checkpoint, target: Target) -> BaseDrafter:
    tokenizer, model = checkpoint.tokenizer, target.selector.load_draft(checkpoint, target)
    return _model_drafter(checkpoint.name, checkpoint.revision, model, tokenizer, target)


def _model_drafter(
    name: str, revision: str | None, model: Model, tokenizer: Tokenizer, target: Target
) -> BaseDrafter:
    if not model.info.supports_rollback:
        raise ModelError(
            f"{name} keeps a state that cannot be rewound after a wrong guess, so it cannot "
            "draft; use a model that has attention layers alone"
        )
    if share_vocabulary(target.checkpoint.tokenizer, tokenizer):
        return draft_model.ModelDrafter(name, revision, model)
    log.info("%s has another tokenizer, so its drafts are translated through text", name)
    return CrossTokenizerDrafter(name, revision, model, tokenizer, target.checkpoint.tokenizer)


def _sibling(target: Target, entries: Sequence[object]) -> list[BaseDrafter]:
    sibling = sibling_of(target.checkpoint.config, target.checkpoint.tokenizer)
    if sibling is None:
        log.info("no draft model is known for %s; drafting by lookup", target.checkpoint.name)
        return []
    if any(isinstance(entry, str) and entry.startswith(f"{sibling}@") for entry in entries):
        return []  # it is loaded at that revision
    try:
        drafter = _load_model(target.selector.open(sibling), target)
    except ModelError as error:
        log.warning("drafting by lookup alone: %s", error)
        return []
    log.info("drafting with %s and lookup", sibling)
    return [drafter]
