"""Mixtral: Mistral with experts in place of each MLP."""

from draftline.models.decoder import Decoder, Family
from draftline.models.spec import ModelSpec


def build(decoder: Decoder) -> ModelSpec:
    windows, rope = decoder.windows([True] * decoder.depth), decoder.rope()
    return decoder.model(
        decoder.layer(
            index, decoder.attention(index, rope, window), decoder.moe(index, "intermediate_size")
        )
        for index, window in enumerate(windows)
    )


FAMILY = Family(
    model_types=("mixtral",),
    architectures=("MixtralForCausalLM",),
    defaults={
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    },
    build=build,
)
