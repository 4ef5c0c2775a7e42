"""The seam between a file format and everything that reads a model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from draftline.checkpoint.adapter import Adapter
from draftline.checkpoint.config import Config
from draftline.checkpoint.modelfile import Modelfile
from draftline.checkpoint.tensors import Tensors
from draftline.errors import ModelError
from draftline.text.chat import ChatTemplate
from draftline.text.tokenizer import Tokenizer


class Checkpoint(Protocol):
    """One model, with config keys and tensor names as transformers spells them.

    Each part is fetched when it is first asked for, so a model that cannot run is refused from
    its config, before its weights are downloaded.
    """

    @property
    def name(self) -> str:
        """As the user gave it, for messages."""

    @property
    def source(self) -> str:
        """The Hub id, with no revision, or the path."""

    @property
    def revision(self) -> str | None:
        """The Hub commit that it comes from."""

    @property
    def location(self) -> Path:
        """Where it is on this machine."""

    @property
    def config(self) -> Config: ...

    @property
    def generation_config(self) -> Mapping[str, Any]:
        """The model's own sampling defaults, and `suppress_tokens`."""

    @property
    def eos_token_ids(self) -> frozenset[int]: ...

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def chat_template(self) -> ChatTemplate: ...

    @property
    def is_pickled(self) -> bool:
        """Whether only PyTorch can read its weights."""

    @property
    def is_native_only(self) -> bool:
        """Whether PyTorch cannot."""

    @property
    def is_drafter(self) -> bool:
        """Whether its format says that it is a head, which cannot run alone."""

    @property
    def is_quantised(self) -> bool:
        """Whether its weights are in blocks, which are never converted."""

    @property
    def adapter(self) -> Adapter | None:
        """One that is merged into `tensors`, and not into the files at `location`."""

    @property
    def modelfile(self) -> Modelfile:
        """It is empty unless the model is Ollama's."""

    @property
    def own_draft(self) -> str | None:
        """The source of a drafter that was published beside it."""

    def remote_tensors(self) -> Tensors | None:
        """Its tensors on the Hub, for their names and shapes, if they are not downloaded yet and
        can be listed without that."""

    def tensors(self) -> Tensors: ...

    def head_tensors(self, stem: str | None = None) -> Tensors:
        """The same for a head. Heads are small, so pickled ones are converted. Where the checkpoint
        has a weights file named `stem`, that holds the head."""

    def weight_bytes(self) -> int:
        """As stored. It fetches the weights."""

    def weights_digest(self, *, sampled: bool = False) -> str:
        """Hashes the weights that it reads, as `digest_of` does. Stored results are keyed by it."""

    def tokenizer_files(self) -> list[Path]:
        """The tokenizer and chat template in transformers' layout, to save with a trained copy."""

    def damaged(self, part: str, cause: str) -> ModelError:
        """The error for a part that cannot be read, with the remedy for this kind of source."""
