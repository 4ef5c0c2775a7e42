"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a
clamped SwiGLU."""

from dataclasses import replace

from draftline.models.decoder import Decoder, Family
from draftline.models.spec import Layer, ModelSpec

_USUAL_ROPE = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def build(decoder: Decoder) -> ModelSpec:
    config, windows, rope = (
        decoder.config,
        decoder.windows(decoder.all_but_every(2)),
        decoder.rope(),
    )
    bias = config.flag("attention_bias")

    def layer(index: int, window: int) -> Layer:
        attention = replace(
            decoder.attention(index, rope, window, qkv_bias=bias, output_bias=bias),
            sinks=decoder.weight(index, "self_attn.sinks", decoder.heads),
        )
        experts = replace(
            decoder.moe(index, "intermediate_size", bias=True),
            swiglu_alpha=config.number("swiglu_alpha"),
            swiglu_limit=config.number("swiglu_limit"),
        )
        return decoder.layer(index, attention, experts)

    return decoder.model(layer(index, window) for index, window in enumerate(windows))


FAMILY = Family(
    model_types=("gpt_oss",),
    architectures=("GptOssForCausalLM",),
    defaults={
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": True,
        "sliding_window": 128,
        "num_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000,
        "rope_parameters": _USUAL_ROPE,
    },
    build=build,
)
