"""Tells from a folder's files whether it is a head and of which kind, and checks it against the
target. A head that is read wrongly still gives the right text, so nothing is guessed."""

from pathlib import Path

from draftline.backends.heads.eagle import Eagle, first_design, read_eagle, third_design
from draftline.backends.heads.medusa import Medusa, read_official, read_vllm
from draftline.backends.heads.unpickling import as_safetensors
from draftline.backends.model import ModelInfo
from draftline.backends.native.settings import Settings
from draftline.backends.native.tensors import Tensors
from draftline.checkpoint.files import ModelFiles
from draftline.errors import ModelError

FORMAT_VERSION = 1
"""Of the heads that `draftline train` saves, as `draftline_format_version` in their config."""


def read_head(files: ModelFiles, target: ModelInfo) -> Eagle | Medusa | None:
    """None for an ordinary model."""
    config = Settings(files.name, files.config)
    if config.count("draftline_format_version", 1) > FORMAT_VERSION:
        raise ModelError(f"{files.name} was saved by a later draftline; upgrade to use it")
    if config.get("model_type") == "medusa" or "medusa_num_heads" in config.values:
        return _medusa(files, config, target)
    kind = config.get("speculators_model_type")
    if kind not in (None, "eagle3"):
        raise ModelError(
            f"{files.name} is a head of the kind {kind}, which is not read; "
            "use an EAGLE or Medusa head"
        )
    third = kind or config.get("draft_vocab_size") or "Eagle3" in str(config.get("architectures"))
    if not third and config.get("num_hidden_layers") != 1:
        return None
    tensors = Tensors(files, _weights(files))
    if not third and "fc.weight" not in tensors:
        return None
    if third or "midlayer.hidden_norm.weight" in tensors:
        design = third_design(config, target.layers)
    else:
        design = first_design(config)
    _check(files, target, design.target_size, design.decoder.vocab_size)
    if design.third and not all(0 <= it <= target.layers for it in design.target_layers):
        layers = ", ".join(map(str, design.target_layers))
        raise _misfit(files, f"it reads layers {layers} and the target has {target.layers}")
    return read_eagle(design, tensors)


def _medusa(files: ModelFiles, config: Settings, target: ModelInfo) -> Medusa:
    own = files.find("medusa_lm_head.safetensors")
    if not own and (pickled := files.find("medusa_lm_head.pt")):
        own = as_safetensors(files, pickled)
    tensors = Tensors(files, [own] if own else _weights(files))
    hidden, size = target.hidden_size, target.vocab_size
    if any("blocks.0.layers." in name for name in tensors.left):
        _check(files, target, config.count("hidden_size"), config.count("vocab_size"))
        return read_vllm(config, tensors, hidden, size)
    for name, tensor in tensors.left.items():  # its config need not give its sizes
        if name.endswith(".weight") and len(tensor.shape) == 2 and "model." not in name:
            _check(files, target, tensor.shape[1], size if ".linear." in name else tensor.shape[0])
    return read_official(tensors, hidden, size)


def _weights(files: ModelFiles) -> list[Path]:
    paths = files.weights(pickled=True)
    return [as_safetensors(files, it) for it in paths] if files.is_pickled else paths


def _check(files: ModelFiles, target: ModelInfo, hidden_size: int, vocab_size: int) -> None:
    for name, its, ours in (
        ("hidden size", hidden_size, target.hidden_size),
        ("vocabulary", vocab_size, target.vocab_size),
    ):
        if its != ours:
            raise _misfit(files, f"it is for a {name} of {its} and the target's is {ours}")


def _misfit(files: ModelFiles, cause: str) -> ModelError:
    return ModelError(
        f"the head {files.name} was made for another model: {cause}; use one that was trained "
        "for this model, or make one with `draftline train`"
    )
