"""Turns the `draft` argument into drafters."""

import os

from draftline.backends.native.loader import NativeBackend
from draftline.drafters.model import ModelDrafter
from draftline.drafters.protocol import Drafter
from draftline.drafters.siblings import check_vocabulary, sibling_of
from draftline.errors import ModelError
from draftline.files import ModelFiles
from draftline.notices import log
from draftline.text.tokenizer import Tokenizer

Draft = str | os.PathLike[str] | None


def load_drafters(
    draft: Draft, target: ModelFiles, tokenizer: Tokenizer, backend: NativeBackend, weights: str
) -> list[Drafter]:
    def load(model: str | os.PathLike[str]) -> Drafter:
        files = ModelFiles(model)
        check_vocabulary(target, tokenizer, files)
        return ModelDrafter(files.name, files.revision, backend.load(files, weights))

    if draft is None or draft == "none":
        return []
    if draft != "auto":
        return [load(draft)]
    sibling = sibling_of(target, tokenizer)
    if sibling is None:
        log.info("no draft model is known for %s; going on without one", target.name)
        return []
    try:
        drafter = load(sibling)
    except ModelError as error:
        log.warning("going on without a draft model: %s", error)
        return []
    log.info("drafting with %s", sibling)
    return [drafter]
