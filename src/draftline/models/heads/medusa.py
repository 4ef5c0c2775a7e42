"""Medusa heads (Cai et al. 2024), in the official layout and in vLLM's."""

from dataclasses import dataclass
from itertools import count, takewhile

import numpy as np
from numpy.typing import NDArray

from draftline.checkpoint.config import Config
from draftline.checkpoint.protocol import Checkpoint
from draftline.checkpoint.tensors import Tensor, Tensors
from draftline.models.heads.target import TargetShape, check_fit


@dataclass(frozen=True)
class MedusaHead:
    blocks: tuple[tuple[Tensor, Tensor | None], ...]  # weight and bias
    output: Tensor | None  # None for the target's


@dataclass(frozen=True)
class Medusa:
    heads: tuple[MedusaHead, ...]
    vocabulary: NDArray[np.int64] | None
    """The target's id for each of its logits, if they are not the same."""


def read_medusa(checkpoint: Checkpoint, target: TargetShape) -> Medusa | None:
    config, hidden, size = checkpoint.config, target.hidden_size, target.vocab_size
    if config.get("model_type") != "medusa" and "medusa_num_heads" not in config:
        return None
    tensors = checkpoint.head_tensors("medusa_lm_head")
    if any("blocks.0.layers." in name for name in tensors.left):
        check_fit(checkpoint.name, target, config.count("hidden_size"), config.count("vocab_size"))
        return _read_vllm(config, tensors, hidden, size)
    for name, tensor in tensors.left.items():  # its config need not give its sizes
        if name.endswith(".weight") and len(tensor.shape) == 2 and "model." not in name:
            outputs, inputs = tensor.shape
            check_fit(checkpoint.name, target, inputs, size if ".linear." in name else outputs)
    return _read_official(tensors, hidden, size)


def _read_official(tensors: Tensors, hidden: int, size: int) -> Medusa:
    """Heads and blocks are counted from the tensors, since a published config miscounts them."""
    tensors.rename(r"^medusa_head\.", "")

    def head(index: int) -> MedusaHead:
        depth = _how_many(tensors, f"{index}.{{}}.linear.weight")
        blocks = tuple(
            _block(tensors, f"{index}.{block}.linear", hidden, True) for block in range(depth)
        )
        output = f"{index}.{depth}.weight"
        return MedusaHead(blocks, tensors.take(output, size, hidden) if output in tensors else None)

    heads = tuple(map(head, range(_how_many(tensors, "{}.0.linear.weight"))))
    # Some are published inside a copy of their target.
    tensors.check_all_taken(harmless=r"model\.|lm_head\." if heads else "$")
    return Medusa(heads, None)


def _read_vllm(config: Config, tensors: Tensors, hidden: int, size: int) -> Medusa:
    tensors.rename(r"^medusa_heads\.", "")
    tensors.rename(r"^lm_head\.", "lm_heads.0.")
    count, depth = config.count("num_heads", 5), config.count("num_hidden_layers", 1)
    outputs, vocabulary = config.count("truncated_vocab_size", size), None
    if outputs != size or "token_map" in tensors:
        ids = tensors.take_integers("token_map", outputs)
        vocabulary = tensors.checked_ids("token_map", ids, size)
    if "lm_heads.0.weight" in tensors and tensors.left["lm_heads.0.weight"].shape[0] == size:
        outputs, vocabulary = size, vocabulary if outputs == size else None  # stored whole
    shared, bias = config.flag("original_lm_head"), config.flag("medusa_fc_bias")
    heads: list[MedusaHead] = []
    for index in range(count):
        names = (f"blocks.{index}.layers.{block}" for block in range(depth))
        blocks = tuple(_block(tensors, name, hidden, bias) for name in names)
        if not shared or index == 0:
            output = tensors.take(f"lm_heads.{index}.weight", outputs, hidden)
        heads.append(MedusaHead(blocks, output))
    tensors.check_all_taken(harmless=r"lm_heads\." if shared else "$")
    return Medusa(tuple(heads), vocabulary)


def _block(tensors: Tensors, name: str, hidden: int, bias: bool) -> tuple[Tensor, Tensor | None]:
    weight = tensors.take(f"{name}.weight", hidden, hidden)
    return weight, tensors.take(f"{name}.bias", hidden) if bias else None


def _how_many(tensors: Tensors, pattern: str) -> int:
    return len(list(takewhile(lambda index: pattern.format(index) in tensors, count())))
