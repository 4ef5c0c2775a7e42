"""Llama, and the many models that are saved as one, such as SmolLM2."""

from draftline.models.decoder import Decoder, Family
from draftline.models.spec import ModelSpec


def build(decoder: Decoder) -> ModelSpec:
    windows, rope = decoder.windows(), decoder.rope()
    bias, mlp_bias = decoder.config.flag("attention_bias"), decoder.config.flag("mlp_bias")
    return decoder.model(
        decoder.layer(
            index,
            decoder.attention(index, rope, window, qkv_bias=bias, output_bias=bias),
            decoder.mlp(index, bias=mlp_bias),
        )
        for index, window in enumerate(windows)
    )


FAMILY = Family(
    model_types=("llama",),
    architectures=("LlamaForCausalLM",),
    defaults={"max_position_embeddings": 2048},
    build=build,
)
