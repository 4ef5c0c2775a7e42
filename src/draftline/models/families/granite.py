"""Dense Granite: Llama with multipliers on the embedding, attention, residuals and logits."""

from dataclasses import replace

from draftline.models.decoder import Decoder, Family
from draftline.models.spec import Block, Layer, ModelSpec

_MULTIPLIERS = (
    "embedding_multiplier",
    "attention_multiplier",
    "residual_multiplier",
    "logits_scaling",
)


def build(decoder: Decoder, *, has_experts: bool = False) -> ModelSpec:
    config, windows, rope = decoder.config, decoder.windows(), decoder.rope()
    embedding_scale, scale, residual_scale, logits_divisor = map(config.number, _MULTIPLIERS)
    bias, mlp_bias = config.flag("attention_bias"), config.flag("mlp_bias")

    def layer(index: int, window: int) -> Layer:
        attention = decoder.attention(
            index, rope, window, qkv_bias=bias, output_bias=bias, scale=scale
        )
        mlp = (
            decoder.moe(index, "intermediate_size")
            if has_experts
            else decoder.mlp(index, bias=mlp_bias)
        )
        return Layer(
            Block(decoder.norm(index, "input_layernorm"), attention, scale=residual_scale),
            Block(decoder.norm(index, "post_attention_layernorm"), mlp, scale=residual_scale),
        )

    layers = (layer(index, window) for index, window in enumerate(windows))
    spec = decoder.model(layers, embedding_scale=embedding_scale)
    return replace(spec, logit_scale=1 / logits_divisor)


FAMILY = Family(
    model_types=("granite",),
    architectures=("GraniteForCausalLM",),
    defaults={"max_position_embeddings": 2048} | dict.fromkeys(_MULTIPLIERS, 1),
    build=build,
    implements=_MULTIPLIERS,
)
