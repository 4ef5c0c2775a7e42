"""Qwen3.5 with experts, and beside them a shared expert that has a gate of its own."""

from dataclasses import replace
from functools import partial

from draftline.models.decoder import Decoder, Family
from draftline.models.families import qwen3_5
from draftline.models.spec import Block, Linear, Sum


def _experts(decoder: Decoder, index: int) -> Sum:
    shared = decoder.mlp(
        index, module="mlp.shared_expert", size_key="shared_expert_intermediate_size"
    )
    gate = decoder.weight(index, "mlp.shared_expert_gate.weight", 1, decoder.hidden_size)
    shared = replace(shared, gate_up=Linear((*shared.gate_up.weights, gate)), gated=True)
    return Sum((Block(None, decoder.moe(index)), Block(None, shared)))


FAMILY = Family(
    model_types=("qwen3_5_moe", "qwen3_5_moe_text"),
    architectures=("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"),
    defaults={
        **qwen3_5.FAMILY.defaults,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    build=partial(qwen3_5.build, feed_forward=_experts),
)
