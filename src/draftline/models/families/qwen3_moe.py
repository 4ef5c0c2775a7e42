"""Qwen3 with experts in place of most MLPs."""

from dataclasses import replace

from draftline.models.decoder import Decoder, Family
from draftline.models.spec import Layer, ModelSpec


def build(decoder: Decoder) -> ModelSpec:
    config, rope = decoder.config, decoder.rope()
    slides = [True] * decoder.depth if config.flag("use_sliding_window") else None
    bias, step = config.flag("attention_bias"), config.count("decoder_sparse_step", 1)
    dense = config.entries("mlp_only_layers", None, int, [])

    def layer(index: int, window: int) -> Layer:
        attention = decoder.attention(
            index, rope, window, qkv_bias=bias, output_bias=bias, head_norms=True
        )
        if index in dense or (index + 1) % step:
            return decoder.layer(index, attention, decoder.mlp(index))
        experts = replace(decoder.moe(index), normalises=config.flag("norm_topk_prob"))
        return decoder.layer(index, attention, experts)

    windows = decoder.windows(slides)
    return decoder.model(layer(index, window) for index, window in enumerate(windows))


FAMILY = Family(
    model_types=("qwen3_moe",),
    architectures=("Qwen3MoeForCausalLM",),
    defaults={
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    build=build,
)
