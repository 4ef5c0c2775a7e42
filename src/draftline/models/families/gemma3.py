"""Gemma 3's text model: norms after each sublayer too, all stored less one; scaled embeddings; and
another RoPE in the layers that have a sliding window."""

from functools import cache, partial

from draftline.models.decoder import Decoder, Family
from draftline.models.rope import read_rope
from draftline.models.spec import Block, Layer, ModelSpec, Rope


def build(decoder: Decoder) -> ModelSpec:
    config = decoder.config
    windows = decoder.windows(decoder.all_but_every(config.count("sliding_window_pattern", 6)))
    bias, by_layer_type = config.flag("attention_bias"), config.section("rope_parameters")

    @cache
    def rope(slides: bool) -> Rope:
        if slides:
            given = by_layer_type.section("sliding_attention").values
            return read_rope(config, decoder.head_dim, given, theta_key="rope_local_base_freq")
        given = by_layer_type.section("full_attention").values
        return read_rope(
            config, decoder.head_dim, {**given, **config.section("rope_scaling").values}
        )

    def layer(index: int, window: int) -> Layer:
        norm = partial(decoder.norm, index, offset=1)
        attention = decoder.attention(
            index,
            rope(window > 0),
            window,
            qkv_bias=bias,
            output_bias=bias,
            head_norms=True,
            norm_offset=1,
            scale=config.number("query_pre_attn_scalar") ** -0.5,
        )
        mlp = decoder.mlp(index)
        return Layer(
            Block(norm("input_layernorm"), attention, norm("post_attention_layernorm")),
            Block(norm("pre_feedforward_layernorm"), mlp, norm("post_feedforward_layernorm")),
        )

    layers = (layer(index, window) for index, window in enumerate(windows))
    return decoder.model(layers, embedding_scale=decoder.hidden_size**0.5, norm_offset=1)


FAMILY = Family(
    model_types=("gemma3", "gemma3_text"),
    architectures=("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"),
    defaults={
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 4,
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 256,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    },
    build=build,
    activation_key="hidden_activation",
    tied_with_images=True,
)
