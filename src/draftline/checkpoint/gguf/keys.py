"""Refuses a file with a key that nothing has read, unless that key cannot change an answer."""

import re
from collections import UserDict
from collections.abc import Mapping
from typing import Any

from draftline.checkpoint.config import Config
from draftline.errors import ModelError


class WatchedKeys(UserDict[str, Any]):
    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.unread = dict(values)

    def __getitem__(self, key: str) -> Any:
        self.unread.pop(key, None)
        return super().__getitem__(key)


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


# Of the keys under the architecture's prefix:
_HARMLESS = _any_of(
    # Sizes that the tensors' shapes are checked against, or that only a missing layer would have.
    r"vocab_size|attention\.value_length(_swa)?|embedding_length_out|leading_dense_block_count",
    r"expert_shared_(count|feed_forward_length)|ssm\.(conv_kernel|\w+_size|time_step_rank|\w+_count)",
    # Images and sound. For text, the axes of M-RoPE are one.
    r"(vision|audio|mm)\..+|\w*(image|video|vision|audio)\w*|spatial_merge_size|\w*deepstack\w*",
    r"(rope\.)?(dimension_sections|mrope_\w+)",
    # These mean something only to another kind of norm, of RoPE or of model.
    r"attention\.layer_norm_epsilon|rope\.scaling\.(finetuned|yarn_\w+|mscale)|pooling_type",
    r"tensor_data_layout",
)
_NEUTRAL = {
    "expert_gating_func": 1,
    "expert_weights_scale": 1,
    "expert_weights_norm": True,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "attention.causal": True,
    "attention.rope_pattern": True,
    "attention.sliding_window_pattern": False,
    "ssm.v_head_reordered": True,
    "embedding_scale": 1,
    "residual_scale": 1,
    "logit_scale": 1,
}

# Of the tokenizer's: those that vocabulary.py reads, and those that apply to no decoder.
_TOKENIZER = _any_of(
    r"ggml\.(model|pre|tokens|token_type|scores|merges|add_(bos|eos)_token|add_space_prefix)",
    r"ggml\.(\w+_token_ids?|suppress_tokens|token_type_count|add_(padding|unknown|mask|cls)_token)",
    r"chat_templates?(\..+)?|huggingface\.json",
)

# Tools record their own work under prefixes of their own, mostly as text.
_NOTES = re.compile(r"(general|split|quantize|imatrix|training|clip)\.")
_ROTATION = re.compile(r"hadamard|rotat")
_COMPUTATION = re.compile(r"transform(?!ers)|permut|rope|norm|attention|activation")
_PROVENANCE = re.compile(r"(^|[._])(version|revision|commit|date|time(stamp)?|at|on|id|step|seed)$")


def refuse_unread(metadata: Config, prefix: str, unread: Mapping[str, Any]) -> None:
    """`unread` are the keys under the architecture's `prefix`, without it."""
    for key, value in metadata.values.items():
        if _ROTATION.search(key.lower()) and value not in (0, "", "none"):
            raise ModelError(
                f"{metadata.model} sets {key!r:.80}: its weights are rotated, and need inputs "
                "that are rotated too; use a file of the model that plain llama.cpp runs"
            )
        is_harmless: object
        if key.startswith(prefix):
            own = key.removeprefix(prefix)
            is_harmless = own not in unread or _HARMLESS.fullmatch(own) or _is_neutral(own, value)
        elif key.startswith("tokenizer."):
            is_harmless = not value or _TOKENIZER.fullmatch(key.removeprefix("tokenizer."))
        else:
            is_harmless = _NOTES.match(key) or _is_note(key.lower(), value)
        if is_harmless:
            continue
        raise ModelError(
            f"{metadata.model} sets {key!r:.80} to {value!r:.60}, which could change its answers "
            "and is not implemented; use another file of the model or, if that key is only a "
            "note, make a copy without it with `gguf-new-metadata --remove-metadata`"
        )


def _is_neutral(key: str, value: Any) -> bool:
    """llama.cpp takes a number that is 0 to be unset."""
    return all(
        item is None or (item == 0 and type(item) is not bool) or item == _NEUTRAL.get(key)
        for item in (value if isinstance(value, list) else [value])
    )


def _is_note(key: str, value: Any) -> bool:
    is_text = all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))
    return not _COMPUTATION.search(key) and (is_text or bool(_PROVENANCE.search(key)))
