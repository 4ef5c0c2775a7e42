"""EAGLE and Medusa heads beside a target that runs on PyTorch. They run without CUDA graphs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch.nn import functional

from draftline.backends.heads.eagle import Eagle
from draftline.backends.heads.medusa import Medusa
from draftline.backends.model import ModelInfo, Output, SequenceInput, States
from draftline.backends.native.tensors import Tensor
from draftline.backends.torch.eagle import EagleNetwork
from draftline.backends.torch.network import AttentionSpan, Network
from draftline.backends.torch.padding import Padded, Shape, pad
from draftline.backends.torch.slots import SlotAccess, SlotCache, SlotPool
from draftline.sampling.arrays import Array, to_device


class TorchEagle:
    def __init__(self, head: Eagle, target: Network) -> None:
        config, self._target = head.design.decoder, target
        weights = {name: _beside(target, it) for name, it in head.tensors.items()}
        self._embedding, self._output = (
            weights.pop(name) if name in weights else theirs.to(target.device)
            for name, theirs in zip(
                ("embed_tokens.weight", "lm_head.weight"), target.tables(), strict=True
            )
        )
        self._network = EagleNetwork(head.design, weights)
        self._spans = [AttentionSpan("attention", it.window) for it in config.layers]
        size, parameters = target.dtype.itemsize, sum(it.numel() for it in weights.values())
        self.info = ModelInfo(
            vocab_size=len(self._output),
            context_length=config.context_length,
            layers=len(config.layers),
            hidden_size=config.hidden_size,
            pass_bytes=(parameters + self._output.numel()) * size,
            parameters=parameters,
            own_bytes=sum(math.prod(it.shape) for it in head.tensors.values()) * size,
            kv_bytes_per_token=2 * len(config.layers) * config.kv_heads * config.head_dim * size,
            prefill_chunk=512,
        )
        self._pool = SlotPool(256, self.info.kv_bytes_per_token)

    @property
    def kv_bytes(self) -> int:
        return self._pool.used_bytes

    def new_cache(self) -> SlotCache:
        return SlotCache(self._pool)

    def merge(self, features: States) -> States:
        with self._target.running():
            return self._network.merge(_to(self._target, features)).float().cpu().numpy()

    def step(self, batch: Sequence[SequenceInput]) -> list[Output]:
        with self._target.running():
            if (needed := sum(len(rows.tokens) for rows in batch)) > self._pool.free:
                self._pool.grow(needed)
            longest = max(len(rows.tokens) for rows in batch)
            sequences = []
            inputs = np.zeros((len(batch), longest, self.info.hidden_size), np.float32)
            for rows, own in zip(batch, inputs, strict=True):
                assert isinstance(rows.cache, SlotCache)
                rows.cache.append(rows.parents)
                sequences.append((rows.cache, rows.tokens))
                own[: len(rows.tokens)] = rows.inputs
            shape = Shape(len(batch), longest, max(len(cache.slots) for cache, _ in sequences))
            arrays = pad(sequences, shape, self._spans)
            padded = Padded(*(to_device(it, self._target.device) for it in arrays))
            tokens, positions, _ = padded.rows
            states, normed = self._network.step(
                self._embedding[tokens],
                _to(self._target, inputs),
                positions,
                partial(self._attend, padded),
            )
            return [
                self._target.output(
                    functional.linear(normed[index, [*rows.logits_indices]], self._output),
                    states[index, [*rows.logits_indices]][None],
                )
                for index, rows in enumerate(batch)
            ]

    def _attend(
        self, padded: Padded[torch.Tensor], layer: int, queries: torch.Tensor, *new: torch.Tensor
    ) -> torch.Tensor:
        access = SlotAccess(self._pool, padded.rows[2], padded.reads)
        keys, values = access.update(new[0], new[1], layer)
        mask = torch.where(padded.visible[layer], 0, torch.finfo(queries.dtype).min / 2)
        return functional.scaled_dot_product_attention(
            queries, keys, values, mask.to(queries.dtype), enable_gqa=True
        )


class TorchMedusa:
    def __init__(self, head: Medusa, target: Network, info: ModelInfo) -> None:
        self._target, self.heads = target, len(head.heads)
        load = cache(partial(_beside, target))
        self._blocks = [
            [(load(weight), load(bias) if bias else None) for weight, bias in it.blocks]
            for it in head.heads
        ]
        self._outputs = [
            load(it.output) if it.output else target.tables()[1].to(target.device)
            for it in head.heads
        ]
        blocks = sum(weight.nbytes for it in self._blocks for weight, _ in it)
        outputs = sum(load(it).nbytes for it in {it.output for it in head.heads} if it)
        read = blocks + sum(it.nbytes for it in self._outputs)
        self.info = replace(info, pass_bytes=read, own_bytes=blocks + outputs)

    def logits(self, state: States, head: int) -> Array:
        with self._target.running():
            row = _to(self._target, state[None])
            for weight, bias in self._blocks[head]:
                row = row + functional.silu(functional.linear(row, weight, bias))
            return self._target.output(functional.linear(row, self._outputs[head]), None).logits[0]


def _to(target: Network, array: States) -> torch.Tensor:
    tensor: torch.Tensor = to_device(array, target.device).to(target.dtype)
    return tensor


def _beside(target: Network, tensor: Tensor) -> torch.Tensor:
    return torch.from_numpy(tensor.read_f32()).to(target.device, target.dtype)
