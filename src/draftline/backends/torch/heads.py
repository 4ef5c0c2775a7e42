"""Decoder heads beside a target that runs on PyTorch. They run without CUDA graphs."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from draftline.backends.model import ModelInfo, Output, SequenceInput
from draftline.backends.torch.head_network import HeadNetwork
from draftline.backends.torch.head_output import HeadOutput
from draftline.backends.torch.network import AttentionSpan, Network
from draftline.backends.torch.padding import Padded, append, pad, run_in_groups
from draftline.backends.torch.slots import PoolOwner, SlotAccess, SlotCache, SlotPool
from draftline.backends.torch.transfer import to_device
from draftline.models.heads.spec import DecoderHead, attention_of


class TorchHead(PoolOwner):
    """EAGLE, MTP or an early exit's adapter."""

    def __init__(self, head: DecoderHead, target: Network) -> None:
        self._spec, decoder, self._target = head.spec, head.spec.decoder, target
        tables = target.tables()
        weights = {name: target.load(tensor) for name, tensor in head.tensors.items()}
        names = decoder.input.embedding.name, decoder.output.name
        self._embedding, output = (
            weights.pop(name) if name in weights else shared.to(target.device)
            for name, shared in zip(names, tables, strict=True)
        )
        self._output = HeadOutput(
            output, head.vocabulary, head.spec.vocab_size, decoder.logit_scale, decoder.logit_cap
        )
        self._network = HeadNetwork(head.spec, weights)
        self._mixers = [attention_of(layer) for layer in decoder.layers]
        size, parameters = target.dtype.itemsize, sum(weight.numel() for weight in weights.values())
        stored = (mixer for mixer in self._mixers if mixer.kv_layer is None)
        self.info = ModelInfo(
            vocab_size=head.spec.vocab_size,
            context_length=decoder.context_length,
            layers=len(self._mixers),
            hidden_size=decoder.hidden_size,
            pass_bytes=(parameters + output.numel()) * size,
            parameters=parameters,
            own_bytes=sum(math.prod(tensor.shape) for tensor in head.tensors.values()) * size,
            kv_bytes_per_token=sum(2 * mixer.kv_heads * mixer.head_dim * size for mixer in stored),
            prefill_chunk=512,
        )
        self.pool = SlotPool(256, self.info.kv_bytes_per_token)

    def forward(self, batch: Sequence[SequenceInput]) -> list[Output]:
        def run(group: Sequence[SequenceInput]) -> list[Output]:
            results = zip(group, self._run(group), strict=True)
            return [self._results(seq, *result) for seq, result in results]

        with self._target.running():
            return run_in_groups(batch, run)

    def _run(self, batch: Sequence[SequenceInput]) -> list[tuple[Tensor, Tensor]]:
        """For each sequence, the states and the normed outputs of its tokens with logits."""
        padded = append_padded(self.pool, batch, self._spans, self._target)
        tokens, positions, _ = padded.inputs
        inputs = stack_padded([*map(self._inputs, batch)], tokens)
        attend = partial(self._attend, padded)
        states, normed = self._network.step(self._embedding[tokens], inputs, positions, attend)
        indices = ([*seq.logits_indices] for seq in batch)
        return [(states[row, at], normed[row, at]) for row, at in enumerate(indices)]

    @property
    def _spans(self) -> list[AttentionSpan]:
        return [AttentionSpan("attention", mixer.window) for mixer in self._mixers]

    def _inputs(self, seq: SequenceInput) -> Tensor:
        assert seq.hidden_states is not None
        states = self._target.tensor_of(seq.hidden_states)
        return self._network.fuse(states) if seq.from_target else states

    def _results(self, seq: SequenceInput, states: Tensor, normed: Tensor) -> Output:
        if clusters := self._spec.clusters:
            (scores,) = self._network.linear(clusters.centroids, normed)
            logits = self._output.logits_of_clusters(normed, scores, clusters.top_k)
        else:
            logits = self._output.logits(normed, seq.bands)
        return self._target.output(logits, states[None])

    def _attend(
        self, padded: Padded[Tensor], layer: int, queries: Tensor, new: list[Tensor]
    ) -> Tensor:
        """The queries are those of the last tokens."""
        access = SlotAccess(self.pool, padded.inputs[2], padded.reads)
        keys, values = access.update(new[0], new[1], layer)
        visible = padded.visible[layer][:, :, new[0].shape[2] - queries.shape[2] :]
        if self._mixers[layer].window_from_block:
            visible = visible | visible[:, :, :1]
        if self._mixers[layer].bidirectional:  # from the start of each window, with no padding
            visible = visible.cummax(-1).values
        return functional.scaled_dot_product_attention(
            queries, keys, values, additive_mask(visible, queries.dtype), enable_gqa=True
        )


class TorchBlockHead(TorchHead):
    """DFlash. Sequences run one at a time, since each has its own amount of new context."""

    def _run(self, batch: Sequence[SequenceInput]) -> list[tuple[Tensor, Tensor]]:
        return [*map(self._run_one, batch)]

    def _run_one(self, seq: SequenceInput) -> tuple[Tensor, Tensor]:
        padded = append_padded(self.pool, [seq], self._spans, self._target, buckets=False)
        (tokens, positions, _), context = padded.inputs, self._inputs(seq)
        embeddings, attend = (
            self._embedding[tokens[:, len(context) :]],
            partial(self._attend, padded),
        )
        states, normed = self._network.step(embeddings, context[None], positions, attend)
        at = [index - len(context) for index in seq.logits_indices]
        return states[0, at], normed[0, at]


class TorchAssistant(TorchHead):
    """Gemma 4's. It reads the keys and values in its target's pool."""

    def __init__(self, head: DecoderHead, target: Network, pool: SlotPool) -> None:
        super().__init__(head, target)
        self._target_pool = pool

    def _run(self, batch: Sequence[SequenceInput]) -> list[tuple[Tensor, Tensor]]:
        return [*map(self._run_one, batch)]

    def _run_one(self, seq: SequenceInput) -> tuple[Tensor, Tensor]:
        assert isinstance(seq.cache, SlotCache)
        device, length = self._target.device, seq.cache.length
        slots = torch.tensor(seq.cache.slots[:length], device=device)

        def attend(layer: int, queries: Tensor, _: list[Tensor]) -> Tensor:
            mixer = self._mixers[layer]
            assert mixer.kv_layer is not None
            keys, values = (
                stored[slots[-mixer.window :].to(stored.device)].to(device).transpose(0, 1)[None]
                for stored in self._target_pool.layers[mixer.kv_layer]
            )
            return functional.scaled_dot_product_attention(queries, keys, values, enable_gqa=True)

        tokens = torch.tensor([seq.tokens], device=device)
        inputs = self._embedding[tokens], self._inputs(seq)[None], torch.full_like(tokens, length)
        states, normed = self._network.step(*inputs, attend)
        return states[0, [*seq.logits_indices]], normed[0, [*seq.logits_indices]]


def append_padded(
    pool: SlotPool,
    batch: Sequence[SequenceInput],
    spans: Sequence[AttentionSpan],
    target: Network,
    buckets: bool = True,
) -> Padded[Tensor]:
    """Adds the tokens to their caches, and lays them out on the target's device."""
    if (needed := sum(len(seq.tokens) for seq in batch)) > pool.free:
        pool.grow(needed)
    shape = append(batch)
    if buckets and target.pads_to_buckets:
        shape = shape.bucket()
    return Padded(*(to_device(array, target.device) for array in pad(batch, shape, spans)))


def stack_padded(states: Sequence[Tensor], tokens: Tensor) -> Tensor:
    """Each sequence's states, with zeros wherever `tokens` has padding."""
    stacked = states[0].new_zeros((*tokens.shape, states[0].shape[-1]))
    for row, own in zip(stacked, states, strict=False):
        row[: len(own)] = own
    return stacked


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, 0, torch.finfo(dtype).min / 2).to(dtype)
