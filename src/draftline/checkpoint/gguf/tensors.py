"""A GGUF file's tensors, under transformers' names and with the converter's changes undone."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from draftline.checkpoint.gguf.header import Header, HeaderError, TensorInfo
from draftline.checkpoint.tensors import BLOCK_TYPES, Deinterleaved, StoredTensor, Tensor, Widened
from draftline.errors import ModelError

_TYPES = {0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 10: "Q2_K"}
_TYPES |= {11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 20: "IQ4_NL", 23: "IQ4_XS"}
_TYPES |= {16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 21: "IQ3_S", 22: "IQ2_S"}
_TYPES |= {24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M", 30: "BF16"}
_TYPES |= {34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0"}

_NOT_TEXT = re.compile(
    r"(v|a|mm|model\.vision_tower)\."
)  # Ollama's files hold the parts for images and sound too

LAYER = re.compile(r"blk\.(\d{1,6})\.(.+)")
_SQUEEZED = {"ssm_conv1d": 2, "shortconv.conv": 2, "ffn_gate_inp_shexp": 1}
"""Tensors that have lost an axis of one, and how many they have left."""

_TABLES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "shared_head.norm": "norm",
    "shared_head.head": "lm_head",
    **{
        f"ffn_{name}_exps": f"mlp.experts.{name}_proj" for name in ("gate", "up", "gate_up", "down")
    },
}
_MTP = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
    "nextn.embed_tokens": "mtp.embed_tokens",
    "nextn.shared_head_head": "mtp.lm_head",
}
_OLLAMA_MTP = re.compile(r"(mtp\.(?:layers\.\d+\.)?)(.+)")
"""Its converter renames only what is within the layer, and leaves the norms less one."""


@dataclass(frozen=True)
class _LessOne(Tensor):
    stored: Tensor

    def read(self, first: int = 0, last: int | None = None) -> NDArray[np.generic]:
        return self.stored.read_f32(first, last) - 1


@dataclass(frozen=True)
class _LogOfNegative(Tensor):
    stored: Tensor

    def read(self, first: int = 0, last: int | None = None) -> NDArray[np.generic]:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.log(-self.stored.read_f32(first, last), dtype=np.float64).astype(np.float32)


def stored_tensors(model: str, header: Header) -> dict[str, StoredTensor]:
    """The language model's, under the file's names. Each lies within the file."""
    tensors = {
        name: _stored(model, name, info, header)
        for name, info in header.tensors.items()
        if math.prod(info.shape) and not _NOT_TEXT.match(name)
    }
    end = 0
    for tensor in sorted(tensors.values(), key=lambda tensor: tensor.offset):
        if tensor.offset < end:
            raise HeaderError("its header claims tensors that overlap")
        end = tensor.offset + tensor.nbytes
    if end > header.file.size:
        raise HeaderError(f"it is cut short: it has {header.file.size:,} of {end:,} bytes")
    return tensors


def _stored(model: str, name: str, info: TensorInfo, header: Header) -> StoredTensor:
    if info.type_number not in _TYPES:
        raise _unknown_type(model, name, info.type_number)
    dtype = _TYPES[info.type_number]
    block = BLOCK_TYPES[dtype].weights if dtype in BLOCK_TYPES else 1
    if info.shape[-1] % block:
        raise HeaderError(f"its header claims that {name!r:.80} is {dtype} of {list(info.shape)}")
    return StoredTensor(dtype, info.shape, header.file, info.offset)


def _unknown_type(model: str, name: str, number: int) -> ModelError:
    from gguf import GGMLQuantizationType

    dtype = {entry.value: entry.name for entry in GGMLQuantizationType}.get(number)
    return ModelError(
        f"{model} stores {name!r:.80} as {dtype or f'type {number}'}, which is not read; use "
        "another file of the model, such as Q4_K_M"
    )


def as_in_transformers(
    stored: Mapping[str, Tensor],
    renamed: Mapping[str, str],
    *,
    depth: int | None,
    interleaved_head_dim: int,
    norms_plus_one: bool,
) -> dict[str, Tensor]:
    """`renamed` adds to the usual names. An unknown name is kept under `model.`, so that it is
    refused as having no place. Layers from `depth` on are for drafting, and go under `mtp.`."""
    names, tensors = {**_TABLES, **_IN_LAYER, **renamed}, {}
    for name, tensor in stored.items():
        layer, local = found.groups() if (found := LAYER.fullmatch(name)) else (None, name)
        if in_mtp := _OLLAMA_MTP.fullmatch(name):
            local = in_mtp[2]
        part, _, kind = local.rpartition(".")
        new = names.get(local) or (f"{names[part]}.{kind}" if part in names else None)
        if in_mtp:
            new = in_mtp[1] + (new or local)
        elif layer and depth and int(layer) >= depth:
            in_layer = f"mtp.layers.{int(layer) - depth}.{new or local}"
            new = f"{_MTP[part]}.{kind}" if part in _MTP and int(layer) == depth else in_layer
        elif layer and new:
            new = f"model.layers.{layer}.{new}"
        elif not (new or "").startswith(("model.", "lm_head.")):
            new = f"model.{name}"
        if len(tensor.shape) == _SQUEEZED.get(part):
            tensor = replace(tensor, shape=(*tensor.shape[:-1], 1, tensor.shape[-1]))
        if tensor.dtype == "F64":
            tensor = Widened.of(tensor)
        if interleaved_head_dim and part in ("attn_q", "attn_k"):
            tensor = Deinterleaved(tensor.dtype, tensor.shape, tensor, interleaved_head_dim)
        elif norms_plus_one and name.endswith("norm.weight") and part != "ssm_norm" and not in_mtp:
            tensor = _LessOne("F32", tensor.shape, tensor)
        elif local == "ssm_a":
            tensor = _LogOfNegative("F32", tensor.shape, tensor)
        tensors[str(new)] = tensor
    return tensors
