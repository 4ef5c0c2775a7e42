"""All that a run needs to go on after a kill."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from draftline.errors import UsageError, one_line
from draftline.storage import replacing

FORMAT_VERSION = 2


@dataclass
class TrainingState:
    job: str
    """A fingerprint of the kind, the models and the prompts."""
    keys: list[str]
    """The prompts that had answers when training began."""
    answering_seconds: float
    width: int = 0
    """Of a head. Version 1 has none, since its heads are as wide as their targets."""
    training_seconds: float = 0
    batches: int = 0
    weights: dict[str, Any] = field(default_factory=dict)
    optimiser: dict[str, Any] = field(default_factory=dict)

    def write(self, path: Path) -> None:
        with replacing(path) as partial:
            torch.save({"format_version": FORMAT_VERSION, **vars(self)}, partial)

    @classmethod
    def read(cls, path: Path, job: str) -> "TrainingState | None":
        if not path.exists():
            return None
        try:
            stored = torch.load(path, map_location="cpu", weights_only=True)
            later = stored.pop("format_version") > FORMAT_VERSION
            checkpoint = None if later else cls(**stored)
        except Exception as error:  # a pickle can be wrong in any way
            raise UsageError(
                f"cannot read {path} ({one_line(error):.80}); remove it to start the training again"
            ) from error
        if checkpoint is None:
            raise UsageError(f"{path} was written by a later draftline; upgrade to go on")
        if checkpoint.job != job:
            raise UsageError(
                f"{path} is from a run with another kind, model or prompts; use the same flags to "
                "go on with it, or name another folder"
            )
        return checkpoint
