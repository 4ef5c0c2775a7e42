"""Converts a head's pickled weights once, so that later runs need no PyTorch."""

import hashlib
from importlib.util import find_spec
from pathlib import Path

from draftline.checkpoint.files import ModelFiles
from draftline.errors import ModelError, one_line
from draftline.extras import INSTALL_TORCH
from draftline.logger import log
from draftline.storage import cache_path, replacing


def as_safetensors(files: ModelFiles, pickled: Path) -> Path:
    source = pickled.resolve()
    identity = f"{source} {source.stat().st_size} {source.stat().st_mtime_ns}"
    digest = hashlib.sha256(identity.encode(errors="surrogateescape")).hexdigest()[:24]
    converted = cache_path("converted", f"{digest}.safetensors")
    if converted.is_file():
        return converted
    if not find_spec("torch"):
        raise ModelError(
            f"{files.name} has only pickled weights, which take PyTorch to convert, once; "
            + INSTALL_TORCH
        )
    import torch
    from safetensors.torch import save_file

    log.info("converting %s of %s to safetensors, once", pickled.name, files.name)
    try:
        stored = torch.load(source, map_location="cpu", weights_only=True)
        tensors = {
            str(name): tensor.detach().contiguous().clone() for name, tensor in stored.items()
        }
    except Exception as error:  # a pickle can be wrong in any way
        cause = f"it is cut short, or holds more than tensors: {one_line(error):.60}"
        raise files.damaged(pickled.name, cause) from error
    with replacing(converted) as partial:
        save_file(tensors, partial)
    return converted
