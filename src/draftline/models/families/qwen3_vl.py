"""Qwen3-VL's language model. For text alone, its three axes of RoPE are one, and it is Qwen3."""

from draftline.models.decoder import Family
from draftline.models.families import qwen3

FAMILY = Family(
    model_types=("qwen3_vl", "qwen3_vl_text"),
    architectures=("Qwen3VLForConditionalGeneration",),
    defaults={
        "max_position_embeddings": 128_000,
        "num_key_value_heads": 32,
        "head_dim": 128,
        "rope_theta": 5e5,
    },
    build=qwen3.build,
)
