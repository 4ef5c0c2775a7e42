"""EAGLE and Medusa heads beside a target that runs on PyTorch. They run without CUDA graphs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch.nn import functional

from draftline.backends.model import ModelInfo, Output, SequenceInput, States
from draftline.backends.torch.eagle import EagleNetwork
from draftline.backends.torch.network import AttentionSpan, Network
from draftline.backends.torch.padding import Padded, Shape, pad
from draftline.backends.torch.slots import SlotAccess, SlotCache, SlotPool
from draftline.checkpoint.tensors import Tensor
from draftline.models.heads.eagle import Eagle, attention_of
from draftline.models.heads.medusa import Medusa
from draftline.sampling.arrays import Array, to_device


class TorchEagle:
    def __init__(self, head: Eagle, target: Network) -> None:
        decoder, self._target = head.spec.decoder, target
        weights = {name: _beside(target, tensor) for name, tensor in head.tensors.items()}
        names = decoder.input.embedding.name, decoder.output.name
        self._embedding, self._output = (
            weights.pop(name) if name in weights else shared.to(target.device)
            for name, shared in zip(names, target.tables(), strict=True)
        )
        self._network = EagleNetwork(head.spec, weights)
        mixers = [attention_of(layer) for layer in decoder.layers]
        self._spans = [AttentionSpan("attention", mixer.window) for mixer in mixers]
        size, parameters = target.dtype.itemsize, sum(weight.numel() for weight in weights.values())
        self.info = ModelInfo(
            vocab_size=len(self._output),
            context_length=decoder.context_length,
            layers=len(mixers),
            hidden_size=decoder.hidden_size,
            pass_bytes=(parameters + self._output.numel()) * size,
            parameters=parameters,
            own_bytes=sum(math.prod(tensor.shape) for tensor in head.tensors.values()) * size,
            kv_bytes_per_token=sum(2 * mixer.kv_heads * mixer.head_dim * size for mixer in mixers),
            prefill_chunk=512,
        )
        self._pool = SlotPool(256, self.info.kv_bytes_per_token)

    @property
    def kv_bytes(self) -> int:
        return self._pool.used_bytes

    def new_cache(self) -> SlotCache:
        return SlotCache(self._pool)

    def fuse(self, features: States) -> States:
        with self._target.running():
            return self._network.fuse(_to(self._target, features)).float().cpu().numpy()

    def forward(self, batch: Sequence[SequenceInput]) -> list[Output]:
        with self._target.running():
            if (needed := sum(len(seq.tokens) for seq in batch)) > self._pool.free:
                self._pool.grow(needed)
            sequences = []
            for seq in batch:
                assert isinstance(seq.cache, SlotCache)
                seq.cache.append(seq.parents)
                sequences.append((seq.cache, seq.tokens))
            longest = max(len(seq.tokens) for seq in batch)
            shape = Shape(len(batch), longest, max(len(cache.slots) for cache, _ in sequences))
            if self._target.pads_to_buckets:
                shape = shape.bucket()
            inputs = np.zeros((shape.batch, shape.tokens, self.info.hidden_size), np.float32)
            for index, seq in enumerate(batch):
                inputs[index, : len(seq.tokens)] = seq.hidden_states
            arrays = pad(sequences, shape, self._spans)
            padded = Padded(*(to_device(array, self._target.device) for array in arrays))
            tokens, positions, _ = padded.inputs
            states, normed = self._network.step(
                self._embedding[tokens],
                _to(self._target, inputs),
                positions,
                partial(self._attend, padded),
            )
            return [
                self._target.output(
                    functional.linear(normed[index, [*seq.logits_indices]], self._output),
                    states[index, [*seq.logits_indices]][None],
                )
                for index, seq in enumerate(batch)
            ]

    def _attend(
        self, padded: Padded[torch.Tensor], layer: int, queries: torch.Tensor, *new: torch.Tensor
    ) -> torch.Tensor:
        access = SlotAccess(self._pool, padded.inputs[2], padded.reads)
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
            [(load(weight), load(bias) if bias else None) for weight, bias in branch.blocks]
            for branch in head.heads
        ]
        self._outputs = [
            load(branch.output) if branch.output else target.tables()[1].to(target.device)
            for branch in head.heads
        ]
        blocks = sum(weight.nbytes for chain in self._blocks for weight, _ in chain)
        outputs = sum(
            load(tensor).nbytes for tensor in {branch.output for branch in head.heads} if tensor
        )
        read = blocks + sum(output.nbytes for output in self._outputs)
        self.info = replace(info, pass_bytes=read, own_bytes=blocks + outputs)

    def logits(self, state: States, head: int) -> Array:
        with self._target.running():
            hidden = _to(self._target, state[None])
            for weight, bias in self._blocks[head]:
                hidden = hidden + functional.silu(functional.linear(hidden, weight, bias))
            logits = functional.linear(hidden, self._outputs[head])
            return self._target.output(logits, None).logits[0]


def _to(target: Network, array: States) -> torch.Tensor:
    tensor: torch.Tensor = to_device(array, target.device).to(target.dtype)
    return tensor


def _beside(target: Network, tensor: Tensor) -> torch.Tensor:
    return torch.from_numpy(tensor.read_f32()).to(target.device, target.dtype)
