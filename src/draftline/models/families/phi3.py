"""Phi-3: fused projections, a sliding window, and RoPE on part of each head."""

from draftline.models.decoder import Decoder, Family
from draftline.models.rope import read_rope
from draftline.models.spec import ModelSpec

_EARLIER_ROPE_NAMES = {"su": "longrope", "yarn": "longrope"}


def build(decoder: Decoder) -> ModelSpec:
    windows = decoder.windows([True] * decoder.depth)
    rope = read_rope(decoder.config, decoder.head_dim, partial=True, aliases=_EARLIER_ROPE_NAMES)
    return decoder.model(
        decoder.layer(
            index,
            decoder.attention(index, rope, window, fused=True),
            decoder.mlp(index, fused=True),
        )
        for index, window in enumerate(windows)
    )


FAMILY = Family(
    model_types=("phi3",),
    architectures=("Phi3ForCausalLM",),
    defaults={
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
    build=build,
)
