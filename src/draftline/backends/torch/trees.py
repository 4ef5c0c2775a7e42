"""The Model protocol for transformers models that take positions and a mask as they are given."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from draftline.backends.model import COMMITTED, ModelInfo, Output, SequenceInput
from draftline.backends.torch.graphs import Graphs, Inputs
from draftline.backends.torch.network import AttentionSpan, Computed, Network
from draftline.backends.torch.padding import (
    MAX_SHORT_TOKENS,
    Padded,
    Shape,
    append,
    pad,
    run_in_groups,
)
from draftline.backends.torch.skipped_blocks import blocks_of, zeroed
from draftline.backends.torch.slots import PoolOwner, SlotAccess, SlotPool
from draftline.backends.torch.transfer import to_device


class TreeModel(PoolOwner):
    def __init__(self, network: Network, info: ModelInfo, spans: Sequence[AttentionSpan]) -> None:
        self.info, self.network, self._spans = info, network, spans
        # On a GPU, growing means capturing every graph again.
        self.pool = SlotPool(
            4096 if network.device.type == "cuda" else 256, info.kv_bytes_per_token
        )
        self.graphs: Graphs | None = None
        self.eager = False
        self.skipped: dict[int, Any] = {}
        """The modules of the blocks that it leaves out."""

    def free_memory(self) -> int:
        return self.network.free_memory()

    def without(self, blocks: Sequence[int], *, briefly: bool = False) -> "TreeModel":
        part, modules = copy(self), blocks_of(self.network, self.info.layers)
        part.eager, part.skipped = briefly, {index: modules[index] for index in blocks}
        saved = [weight for index in blocks for weight in modules[index].parameters()]
        part.info = replace(
            self.info,
            own_bytes=0,
            pass_bytes=self.info.pass_bytes - sum(weight.nbytes for weight in saved),
            parameters=self.info.parameters - sum(weight.numel() for weight in saved),
        )
        return part

    def forward(
        self, batch: Sequence[SequenceInput], hidden_layers: Sequence[int] = ()
    ) -> list[Output]:
        with self.network.running():
            if (needed := sum(len(seq.tokens) for seq in batch)) > self.pool.free:
                if self.graphs:
                    self.graphs.forget()
                self.pool.grow(needed)
            return run_in_groups(batch, partial(self._run, hidden_layers=tuple(hidden_layers)))

    def use_graphs(self, graphs: Graphs) -> None:
        """Captures the shapes that a short request needs now, so that it does not stall."""
        self.graphs = graphs
        for count in (32, 16, 8, 4, 2, 1):
            self.forward([SequenceInput.chain(self.new_cache(), [0] * count)])

    def agrees_with_its_own_forward(self) -> bool:
        """Whether a branch that is out of place in the cache, grown over two passes and behind a
        sibling, gets the logits that the model gives to the same text."""
        text = [(7 * at + 5) * self.info.vocab_size // 101 for at in range(12)]
        main, sibling, cache = text[:7], text[7:], self.new_cache()
        self.forward([SequenceInput.chain(cache, main[:2])])
        cache.keep([0, 1])
        self.forward(
            [SequenceInput(cache, [*sibling, main[2]], [COMMITTED, 0, 1, 2, 3, COMMITTED], [])]
        )
        (output,) = self.forward([SequenceInput(cache, main[3:], [5, 6, 7, 8], range(4))])
        with self.network.running():
            tokens = torch.tensor([main], device=self.network.device)
            expected = self.network.call(tokens, None, 3).logits[0].float().cpu()
        error = (torch.as_tensor(output.logits).cpu() - expected).std() / expected.std()
        return bool(error < (1e-4 if self.network.dtype.itemsize >= 4 else 0.1))

    def _run(self, batch: Sequence[SequenceInput], hidden_layers: tuple[int, ...]) -> list[Output]:
        shape = append(batch)
        graphs = self.graphs if self._suits_a_graph(shape.bucket()) else None
        if graphs or self.network.pads_to_buckets:
            shape = shape.bucket()
        padded = pad(batch, shape, self._spans)
        inputs = Padded(*(to_device(array, self.network.device) for array in padded))
        if graphs:
            first, work = 0, partial(self._compute, first_column=0, hidden_layers=hidden_layers)
            with self.network.without_waits():
                computed = graphs.run((shape, hidden_layers, tuple(self.skipped)), inputs, work)
        else:
            first = min(
                (seq.logits_indices[0] for seq in batch if seq.logits_indices),
                default=max(len(seq.tokens) for seq in batch) - 1,
            )
            computed = self._compute(inputs, first, hidden_layers)

        outputs, hidden = [], computed.hidden
        for index, seq in enumerate(batch):
            logits = _take(
                computed.logits[index], [position - first for position in seq.logits_indices]
            )
            states = None if hidden is None else hidden[:, index, : len(seq.tokens)]
            outputs.append(self.network.output(logits, states))
        return outputs

    def _suits_a_graph(self, shape: Shape) -> bool:
        is_short = shape.tokens <= MAX_SHORT_TOKENS
        can_run = self.network.can_run_without_waits(shape.batch * shape.tokens)
        return bool(self.graphs and self.graphs.working and is_short and can_run and not self.eager)

    def _compute(self, padded: Inputs, first_column: int, hidden_layers: Sequence[int]) -> Computed:
        tokens, positions, writes = padded.inputs
        dtype = self.network.dtype
        masks = torch.full_like(padded.visible, torch.finfo(dtype).min, dtype=dtype)
        masks.masked_fill_(padded.visible, 0)
        by_type = {span.layer_type: mask for span, mask in zip(self._spans, masks, strict=True)}
        with zeroed(self.skipped):
            return self.network.call(
                tokens,
                SlotAccess(self.pool, writes, padded.reads),
                first_column,
                hidden_layers,
                position_ids=positions,
                attention_mask=by_type if len(masks) > 1 else masks[0],
            )


def _take(logits: torch.Tensor, indices: list[int]) -> torch.Tensor:
    """A slice where it can be, since sending a list of indices to a GPU waits for it."""
    if not indices:
        return logits[:0]
    return (
        logits[indices[0] : indices[-1] + 1]
        if indices[-1] - indices[0] < len(indices)
        else logits[indices]
    )
