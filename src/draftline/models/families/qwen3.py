"""Qwen3: Qwen2's windows, and a norm over each query and key head."""

from draftline.models.decoder import Decoder, Family
from draftline.models.families import qwen2
from draftline.models.spec import ModelSpec


def build(decoder: Decoder) -> ModelSpec:
    windows, rope = qwen2.windows_of(decoder), decoder.rope()
    bias = decoder.config.flag("attention_bias")
    return decoder.model(
        decoder.layer(
            index,
            decoder.attention(
                index, rope, window, qkv_bias=bias, output_bias=bias, head_norms=True
            ),
            decoder.mlp(index),
        )
        for index, window in enumerate(windows)
    )


FAMILY = Family(
    model_types=("qwen3",),
    architectures=("Qwen3ForCausalLM",),
    defaults={**qwen2.FAMILY.defaults, "head_dim": 128},
    build=build,
)
