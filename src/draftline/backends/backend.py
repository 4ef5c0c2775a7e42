"""The seam between what a checkpoint says and whatever runs it."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, Protocol, TypeVar

from draftline.backends.cache.prefix_cache import PrefixStore
from draftline.backends.model import HeadModel, MedusaModel, Model, States
from draftline.checkpoint.protocol import Checkpoint
from draftline.models.heads.medusa import Medusa
from draftline.models.heads.mtp import TransformersMtp
from draftline.models.heads.spec import DecoderHead
from draftline.sampling.logits import Array

Loaded = TypeVar("Loaded", bound=Model)


class Backend(Protocol[Loaded]):
    """`Loaded` is its own kind of Model. `weights` is "stored", or a weight format."""

    @property
    def on_cpu(self) -> bool: ...

    @property
    def weight_formats(self) -> Collection[str]: ...

    def check(self, checkpoint: Checkpoint) -> None:
        """Refuses what it cannot run, from the config alone."""

    def load(self, checkpoint: Checkpoint, weights: str) -> Loaded: ...

    def load_int4_copy(self, checkpoint: Checkpoint, target: Loaded) -> Model: ...

    def load_head(
        self, name: str, head: DecoderHead | TransformersMtp, target: Loaded, weights: str
    ) -> HeadModel:
        """A head may share its target's tables, so it runs where the target does."""

    def load_medusa(self, name: str, head: Medusa, target: Loaded, weights: str) -> MedusaModel: ...

    def tables(self, model: Loaded) -> tuple[Array, Array]:
        """The embedding and the output matrix, unquantised."""

    def logits_of(self, model: Loaded, final_states: States) -> Array:
        """What the model's output stage makes of states after its final norm."""

    def prefix_store(self, folder: Path, limit: int) -> PrefixStore:
        """`limit` is in bytes."""

    def describe(self, model: Loaded) -> dict[str, Any]:
        """How it runs, as JSON values."""
