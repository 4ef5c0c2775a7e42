"""An MTP head of a family that has no spec here. transformers builds and loads its layer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from draftline.backends.model import ModelInfo, Output, SequenceInput
from draftline.backends.torch.head_output import HeadOutput
from draftline.backends.torch.heads import additive_mask, append_padded, stack_padded
from draftline.backends.torch.network import AttentionSpan, Network
from draftline.backends.torch.padding import run_in_groups
from draftline.backends.torch.slots import PoolOwner, SlotAccess, SlotPool


class TransformersMtpHead(PoolOwner):
    def __init__(self, module: Any, target: Network, info: ModelInfo) -> None:
        """`module` is an `MtpModel`. Its first layer is used at every depth."""
        self._module, self._target = module.eval(), target
        self._output = HeadOutput(target.tables()[1].to(target.device), None, info.vocab_size)
        weights = [*module.layers[0].parameters()]
        own_bytes = sum(weight.nbytes for weight in weights)
        self.info = replace(
            info,
            layers=1,
            pass_bytes=own_bytes + self._output.matrix.nbytes,
            parameters=sum(weight.numel() for weight in weights),
            own_bytes=own_bytes,
            kv_bytes_per_token=info.kv_bytes_per_token // info.layers,
            state_bytes=0,
        )
        self.pool = SlotPool(256, self.info.kv_bytes_per_token)

    def forward(self, batch: Sequence[SequenceInput]) -> list[Output]:
        return run_in_groups(batch, self._run)

    def _run(self, batch: Sequence[SequenceInput]) -> list[Output]:
        module, target = self._module, self._target
        with target.running():
            padded = append_padded(self.pool, batch, [AttentionSpan("attention", 0)], target)
            tokens, positions, writes = padded.inputs
            embeddings = module.embed_tokens(tokens)
            states = module.layers[0](
                embeddings,
                stack_padded([target.tensor_of(seq.hidden_states) for seq in batch], tokens),
                position_embeddings=module.rotary_emb(embeddings, position_ids=positions),
                attention_mask=additive_mask(padded.visible[0], target.dtype),
                position_ids=positions,
                cache=SlotAccess(self.pool, writes, padded.reads),
            )
            chosen = (row[[*seq.logits_indices]] for row, seq in zip(states, batch, strict=False))
            return [
                target.output(self._output.logits(own, seq.bands), own[None])
                for own, seq in zip(chosen, batch, strict=True)
            ]
