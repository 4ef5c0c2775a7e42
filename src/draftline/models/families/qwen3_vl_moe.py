"""The language model of Qwen3-VL with experts, which always normalises their scores."""

from draftline.models.decoder import Family
from draftline.models.families import qwen3_moe

FAMILY = Family(
    model_types=("qwen3_vl_moe", "qwen3_vl_moe_text"),
    architectures=("Qwen3VLMoeForConditionalGeneration",),
    defaults={
        "max_position_embeddings": 128_000,
        "num_key_value_heads": 16,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "rope_theta": 5e5,
    },
    build=lambda decoder: qwen3_moe.build(decoder.updated({"norm_topk_prob": True})),
)
