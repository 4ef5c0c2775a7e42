"""The architectures of heads in GGUF. Each becomes the config and the tensors' names that the head
has in safetensors, so that `models/heads` reads both alike."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from draftline.checkpoint.config import Config
from draftline.checkpoint.gguf.architectures import (
    GEMMA4_NAMES,
    Architecture,
    Values,
    gemma4,
    window,
)
from draftline.checkpoint.tensors import Tensor


def _sizes(keys: Config, usual: Values) -> Values:
    ids = usual["tensors"].get("d2t")
    return {
        "draft_vocab_size": ids.shape[0] if ids else usual["vocab_size"],
        "target_hidden_size": keys.count("target_hidden_size", usual["hidden_size"]),
    }


def _eagle3(keys: Config, usual: Values) -> Values:
    return _sizes(keys, usual) | {
        "eagle_aux_hidden_state_layer_ids": keys.entries("target_layers", None, int),
        **{name: keys.flag(name) for name in ("norm_before_residual", "norm_before_fc")},
    }


def _dflash(keys: Config, usual: Values) -> Values:
    """DSpark and DFlash 2 have this architecture too, and are known by their tensors."""
    markov = usual["tensors"].get("markov_w1.weight")
    keys.flag("has_confidence_head")  # as the tensors show
    same = ("block_size", "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
    return {
        **_sizes(keys, usual),
        **window(keys, usual),
        **{name: keys.get(name) for name in (*same, "final_logit_softcapping")},
        "architectures": ["DFlashDraftModel"],
        "aux_hidden_state_layer_ids": keys.entries("target_layers", None, int),
        "mask_token_id": usual["metadata"].count("tokenizer.ggml.mask_token_id", lowest=0),
        "sample_from_anchor": keys.flag("sample_from_anchor", bool(markov)),
        "markov_rank": markov.shape[-1] if markov else 0,
        "is_causal": keys.get("attention.causal"),
        "output_multiplier": keys.get("logit_scale"),
        "input_embedding_scale": keys.get("embedding_scale"),
    }


def _assistant(keys: Config, usual: Values) -> Values:
    """llama.cpp's converter drops its clusters, so it scores the whole vocabulary."""
    usual = usual | {"num_hidden_layers": keys.count("block_count")}  # all count as `nextn`
    text = {key: value for key, value in usual.items() if key not in ("tensors", "metadata")}
    return {
        "backbone_hidden_size": keys.count("embedding_length_out"),
        "text_config": text | gemma4(keys, usual),
    }


_NAMES = {
    **{name: f"model.{name}" for name in ("fc", "d2t")},
    "attn_norm_2": "hidden_norm",
    "attn_sinks.weight": "self_attn.sinks",
    **{f"markov_{name}": f"model.markov_head.markov_{name}" for name in ("w1", "w2")},
    "conf_proj": "model.confidence_head.proj",
    "selector_hidden": "model.candidate_selector.hidden_projection",
    **{
        f"selector_{name}.weight": f"model.candidate_selector.{name}_codebook"
        for name in ("predecessor", "successor")
    },
    **{
        f"{own}_conv_{part}": f"{theirs}_conv.{name}"
        for own, theirs in (("attn", "attention"), ("ffn", "mlp"))
        for part, name in (("base", "base_kernel"), ("proj", "kernel_projection"))
    },
}
_PROJECTIONS = {f"nextn.{name}_projection": f"model.{name}_projection" for name in ("pre", "post")}

HEADS = {
    "eagle3": Architecture(
        "llama",
        _eagle3,
        interleaved=True,
        renamed=_NAMES | {"enc.output_norm": "model.input_norm"},
        is_head=True,
    ),
    "dflash": Architecture(
        "qwen3", _dflash, renamed=_NAMES | {"enc.output_norm": "model.hidden_norm"}, is_head=True
    ),
    "gemma4-assistant": Architecture(
        "gemma4_assistant", _assistant, renamed=GEMMA4_NAMES | _PROJECTIONS, is_head=True
    ),
}


@dataclass(frozen=True)
class _Offsets(Tensor):
    """GGUF has each row's token id, and safetensors that id less the row."""

    stored: Tensor

    def read(self, first: int = 0, last: int | None = None) -> NDArray[np.generic]:
        ids = self.stored.read(first, last).astype(np.int64)
        return ids - np.arange(first, first + len(ids))


def as_a_head(tensors: dict[str, Tensor], model_type: str) -> dict[str, Tensor]:
    """Takes the names that a model's tensors would have."""
    if model_type == "gemma4_assistant":
        own = {name: name.removeprefix("model.") for name in tensors if "_projection." in name}
        kept = (name for name in tensors if not name.startswith("model.masked_embd"))
        return {own.get(name, name): tensors[name] for name in kept}
    tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    if ids := tensors.get("d2t"):
        tensors["d2t"] = _Offsets(ids.dtype, ids.shape, ids)
    return tensors
