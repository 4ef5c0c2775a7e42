"""Turns the `draft` argument into drafters."""

import os
import pkgutil
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from draftline.backends.heads.eagle import Eagle
from draftline.backends.heads.reading import read_head
from draftline.backends.model import Model
from draftline.backends.selection import Backends, is_module
from draftline.checkpoint.files import ModelFiles
from draftline.errors import ModelError, UsageError, one_line
from draftline.logger import log
from draftline.spec_decode.drafters.cross_tokenizer import CrossTokenizerDrafter
from draftline.spec_decode.drafters.draft_model import ModelDrafter
from draftline.spec_decode.drafters.eagle import EagleDrafter
from draftline.spec_decode.drafters.lookup import LookupDrafter
from draftline.spec_decode.drafters.medusa import MedusaDrafter
from draftline.spec_decode.drafters.self_speculative import SelfSpeculativeDrafter
from draftline.spec_decode.drafters.skip_search import blocks_to_skip
from draftline.spec_decode.protocol import Drafter
from draftline.spec_decode.siblings import share_vocabulary, sibling_of
from draftline.text.tokenizer import Tokenizer

_One = str | os.PathLike[str] | Drafter
Draft = _One | Sequence[_One] | None

IMPORT_PATH = re.compile(r"[\w.]+:[\w.]+")
_OWN = re.compile(r"exit:[^A-Z]{0,9}|self:[^A-Z]*")  # a class of a module so named has a capital


@dataclass(frozen=True)
class DraftLoader:
    target: ModelFiles
    tokenizer: Tokenizer
    backends: Backends
    model: Model
    weights: ModelFiles
    """`target` may hold only its tokenizer."""

    def load(self, draft: Draft) -> list[Drafter]:
        entries = list(draft) if isinstance(draft, list | tuple) else [draft]
        if draft is None or entries == ["none"]:
            return []
        if "none" in entries:
            raise UsageError("the draft none cannot be combined with others; drop it or them")
        if not self.model.info.supports_rollback:
            cause = f"{self.target.name} keeps a state that cannot be rewound after a wrong guess"
            if entries not in (["auto"], []):
                raise ModelError(f"{cause}, so it cannot take a draft; set the draft to none")
            log.info("%s, so it decodes plainly", cause)
            return []
        drafters = []
        if "auto" in entries:
            drafters = self._sibling()
            named = [drafter.name for drafter in drafters]
            entries = [it for it in (*entries, "lookup") if it not in ("auto", *named)]
        once = [it for index, it in enumerate(entries) if it not in entries[:index]]
        return [*drafters, *map(self.one, once)]

    def one(self, entry: object) -> Drafter:
        if entry == "lookup":
            return LookupDrafter()
        if entry == "skip" and not os.path.isfile("skip/config.json"):
            blocks = blocks_to_skip(self.target.name, self.model, self.tokenizer)
            return SelfSpeculativeDrafter("skip", None, self.model.without(blocks))
        if isinstance(entry, str) and _OWN.fullmatch(entry) and not os.path.isdir(entry):
            return self._own(entry)
        if isinstance(entry, str) and IMPORT_PATH.fullmatch(entry) and not os.path.isdir(entry):
            entry = _instantiate(entry)
        elif isinstance(entry, str | os.PathLike):
            return self.stored(ModelFiles(entry))
        if is_module(entry) and not hasattr(entry, "start"):
            return self._module(entry)
        if isinstance(entry, type):
            raise UsageError(f"the draft {entry.__name__} is a class; pass an instance of it")
        if not callable(getattr(entry, "start", None)):
            raise UsageError(
                "a draft must be auto, lookup, skip, exit:N, self:int4, a model, a head, or a "
                f"Drafter with a start() method, not {entry!r:.60}"
            )
        return entry  # type: ignore[return-value]

    def _own(self, entry: str) -> Drafter:
        if entry == "self:int4":
            return ModelDrafter(entry, None, self.backends.load_int4_copy(self.weights, self.model))
        kind, _, count = entry.partition(":")
        layers = self.model.info.layers
        if kind == "self":
            raise UsageError(f"there is no draft {entry}; the quantised copy is self:int4")
        if not count.isdecimal() or not 0 < int(count) < layers:
            raise UsageError(
                f"{self.target.name} has {layers} layers, so the draft {entry} is not possible; "
                f"give exit:N with N from 1 to {layers - 1}"
            )
        return SelfSpeculativeDrafter(
            entry, None, self.model.without(range(2 * int(count), 2 * layers))
        )

    def stored(self, files: ModelFiles) -> Drafter:
        head, name = read_head(files, self.model.info), files.name
        if isinstance(head, Eagle):
            eagle = self.backends.load_eagle(name, head, self.model)
            return EagleDrafter(name, files.revision, eagle, head)
        if head:
            medusa = self.backends.load_medusa(name, head, self.model)
            return MedusaDrafter(name, files.revision, medusa, head)
        return self._model(files)

    def _model(self, files: ModelFiles) -> ModelDrafter:
        tokenizer = Tokenizer(self.backends.text_files(files))
        return self._drafter(files.name, files.revision, self.backends.load_draft(files), tokenizer)

    def _module(self, module: Any) -> ModelDrafter:
        """One that does not say where it came from is taken to have the target's tokenizer."""
        from draftline.backends.torch.capabilities import adapt
        from draftline.backends.torch.staging import name_of_module, stage_module

        name, tokenizer = name_of_module(module), self.tokenizer
        model = adapt(module, name)
        if getattr(module, "name_or_path", ""):
            tokenizer = Tokenizer(stage_module(module, None, self.backends.trust_remote_code))
        return self._drafter(name, None, model, tokenizer)

    def _drafter(
        self, name: str, revision: str | None, model: Model, tokenizer: Tokenizer
    ) -> ModelDrafter:
        if not model.info.supports_rollback:
            raise ModelError(
                f"{name} keeps a state that cannot be rewound after a wrong guess, so it cannot "
                "draft; use a model that has attention layers alone"
            )
        if share_vocabulary(self.tokenizer, tokenizer):
            return ModelDrafter(name, revision, model)
        log.info("%s has another tokenizer, so its drafts are translated through text", name)
        return CrossTokenizerDrafter(name, revision, model, tokenizer, self.tokenizer)

    def _sibling(self) -> list[ModelDrafter]:
        sibling = sibling_of(self.target, self.tokenizer)
        if sibling is None:
            log.info("no draft model is known for %s; drafting by lookup", self.target.name)
            return []
        try:
            drafter = self._model(ModelFiles(sibling))
        except ModelError as error:
            log.warning("drafting by lookup alone: %s", error)
            return []
        log.info("drafting with %s and lookup", sibling)
        return [drafter]


def _instantiate(path: str) -> object:
    try:
        return pkgutil.resolve_name(path)()
    except Exception as error:  # it runs the user's own code
        raise UsageError(
            f"cannot make the drafter {path} ({type(error).__name__}: {one_line(error)}); name a "
            "class that can be imported and takes no arguments, as module:Class"
        ) from error
