"""Lists the tensors of safetensors files, which the safetensors library has checked."""

import json
import re
from collections.abc import Sequence

from safetensors import SafetensorError, safe_open

from draftline.checkpoint.files import ModelFiles
from draftline.checkpoint.identity import WeightFile
from draftline.checkpoint.tensors import StoredTensor, Tensor, Tensors
from draftline.errors import one_line

_OTHER_PARTS = "vision_|visual|audio_tower|multi_modal|embed_vision|embed_audio|mtp"


def read_tensors(files: ModelFiles, parts: Sequence[WeightFile], prefix: str = "") -> Tensors:
    """Only the headers are read. `prefix` is taken off the names."""
    tensors: dict[str, Tensor] = {}
    for part in parts:
        try:
            tensors |= _read_header(part, prefix)
        except (SafetensorError, OSError) as error:
            cause = f"it is truncated or not a safetensors file: {one_line(error)}"
            raise files.damaged(part.path.name, cause) from error
    return Tensors(files.name, tensors)


def _read_header(part: WeightFile, prefix: str) -> dict[str, Tensor]:
    with safe_open(part.path, "numpy") as checked, open(part.path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        entries = {name: header[name] for name in checked.keys()}  # noqa: SIM118
    return {
        _text_model_name(name.removeprefix(prefix)): StoredTensor(
            entry["dtype"], tuple(entry["shape"]), part, 8 + length + entry["data_offsets"][0]
        )
        for name, entry in entries.items()
    }


def _text_model_name(name: str) -> str:
    """In a model that takes images too, the language model is one part among several."""
    name = re.sub(rf"^model\.(?={_OTHER_PARTS})|^language_model\.", "", name)
    name = name.replace(".self_attn.gate_proj.", ".self_attn.g_proj.")  # as LFM3's module is named
    return name.replace("model.language_model.", "model.")
