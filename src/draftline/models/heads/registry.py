"""Tells from a checkpoint's config and tensors whether it is a head, and of which kind.

A head that is read wrongly still gives the right text, only no sooner, so nothing is guessed.
"""

from draftline.checkpoint.protocol import Checkpoint
from draftline.errors import ModelError
from draftline.models.heads.assistant import read_assistant
from draftline.models.heads.dflash import read_dflash
from draftline.models.heads.eagle import read_eagle
from draftline.models.heads.exit_adapter import read_exit_adapter
from draftline.models.heads.medusa import Medusa, read_medusa
from draftline.models.heads.mtp import read_lone_mtp
from draftline.models.heads.spec import DecoderHead
from draftline.models.heads.target import TargetShape

FORMAT_VERSION = 1
"""Of the heads that `draftline train` saves, as `draftline_format_version` in their config."""

Head = DecoderHead | Medusa

# Each gives None for a checkpoint that is not of its kind.
_READERS = (read_medusa, read_assistant, read_dflash, read_exit_adapter, read_lone_mtp, read_eagle)


def read_head(checkpoint: Checkpoint, target: TargetShape) -> Head | None:
    """None for an ordinary model."""
    if checkpoint.config.count("draftline_format_version", 1) > FORMAT_VERSION:
        raise ModelError(f"{checkpoint.name} was saved by a later draftline; upgrade to use it")
    return next(filter(None, (read(checkpoint, target) for read in _READERS)), None)
