"""Qwen2 and Qwen2.5: biases on the queries, keys and values, and an optional sliding window."""

from draftline.models.decoder import Decoder, Family
from draftline.models.spec import ModelSpec


def windows_of(decoder: Decoder) -> list[int]:
    first = decoder.config.count("max_window_layers", 28, lowest=0)
    sliding = [index >= first for index in range(decoder.depth)]
    return decoder.windows(sliding if decoder.config.flag("use_sliding_window") else None)


def build(decoder: Decoder) -> ModelSpec:
    windows, rope = windows_of(decoder), decoder.rope()
    return decoder.model(
        decoder.layer(
            index, decoder.attention(index, rope, window, qkv_bias=True), decoder.mlp(index)
        )
        for index, window in enumerate(windows)
    )


FAMILY = Family(
    model_types=("qwen2",),
    architectures=("Qwen2ForCausalLM",),
    defaults={"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096},
    build=build,
)
