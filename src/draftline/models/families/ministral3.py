"""Ministral 3: Mistral whose queries grow with their position, past its trained length."""

from dataclasses import replace

from draftline.models.decoder import Decoder, Family
from draftline.models.spec import Layer, ModelSpec

_USUAL_ROPE = {
    "rope_type": "yarn",
    "factor": 16,
    "original_max_position_embeddings": 16_384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}


def build(decoder: Decoder) -> ModelSpec:
    config = decoder.config
    parameters = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    windows, rope = decoder.windows([True] * decoder.depth), decoder.rope()
    growth, period = 0.0, 1
    if parameters.get("llama_4_scaling_beta"):
        growth = parameters.number("llama_4_scaling_beta")
        period = parameters.count("original_max_position_embeddings")

    def layer(index: int, window: int) -> Layer:
        attention = decoder.attention(index, rope, window)
        attention = replace(attention, scale_growth=growth, scale_period=period)
        return decoder.layer(index, attention, decoder.mlp(index))

    return decoder.model(layer(index, window) for index, window in enumerate(windows))


FAMILY = Family(
    model_types=("ministral3",),
    architectures=("Ministral3ForCausalLM",),
    defaults={
        "max_position_embeddings": 262_144,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "rope_parameters": _USUAL_ROPE,
    },
    build=build,
)
