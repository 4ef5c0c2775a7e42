"""LFM2: gated short convolutions, with attention in some layers."""

from collections.abc import Callable
from dataclasses import replace

from draftline.models.decoder import Decoder, Family
from draftline.models.spec import (
    Attention,
    Block,
    Layer,
    Mlp,
    ModelSpec,
    Rope,
    ShortConvolution,
    Sublayer,
)


def mlp(decoder: Decoder, index: int, inner: int) -> Mlp:
    hidden = decoder.hidden_size
    return Mlp(
        decoder.linear(index, {"feed_forward.w1": inner, "feed_forward.w3": inner}, hidden),
        decoder.linear(index, {"feed_forward.w2": hidden}, inner),
        "silu",
    )


def _sized_mlp(decoder: Decoder, index: int) -> Mlp:
    config = decoder.config
    inner = config.count("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if config.flag("block_auto_adjust_ff_dim", True):
        inner = int(int(2 * inner / 3) * config.number("block_ffn_dim_multiplier", 1))
        inner += -inner % config.count("block_multiple_of", 256)
    return mlp(decoder, index, inner)


def build(
    decoder: Decoder, feed_forward: Callable[[Decoder, int], Sublayer] = _sized_mlp
) -> ModelSpec:
    config, rope, known = decoder.config, decoder.rope(), ("conv", "full_attention")
    tied = config.flag("tie_embedding", config.flag("tie_word_embeddings"))
    decoder = decoder.updated({"rms_norm_eps": config.number("norm_eps")})
    attending = config.entries("full_attn_idxs", None, int, [*range(decoder.depth)])
    usual = [known[index in attending] for index in range(decoder.depth)]

    def layer(index: int, layer_type: str) -> Layer:
        is_conv = layer_type == "conv"
        mixer = convolution(decoder, index) if is_conv else _attention(decoder, index, rope)
        return Layer(
            Block(decoder.norm(index, "operator_norm"), mixer),
            Block(decoder.norm(index, "ffn_norm"), feed_forward(decoder, index)),
        )

    layer_types = decoder.layer_types(known, usual)
    spec = decoder.model(layer(index, layer_type) for index, layer_type in enumerate(layer_types))
    return replace(spec, final_norm=decoder.norm(None, "embedding_norm"), tied=tied)


def _attention(decoder: Decoder, index: int, rope: Rope) -> Attention:
    queries = decoder.heads * decoder.head_dim
    return replace(
        decoder.attention(index, rope, 0),
        output=decoder.linear(index, {"self_attn.out_proj": decoder.hidden_size}, queries),
        query_norm=decoder.norm(index, "self_attn.q_layernorm", decoder.head_dim),
        key_norm=decoder.norm(index, "self_attn.k_layernorm", decoder.head_dim),
    )


def convolution(decoder: Decoder, index: int) -> ShortConvolution:
    hidden, bias = decoder.hidden_size, decoder.config.flag("conv_bias")
    return ShortConvolution(
        decoder.linear(index, {"conv.in_proj": 3 * hidden}, hidden, bias),
        decoder.linear(index, {"conv.out_proj": hidden}, hidden, bias),
        decoder.weight(index, "conv.conv.weight", hidden, 1, decoder.taps("conv_L_cache")),
        decoder.weight(index, "conv.conv.bias", hidden) if bias else None,
    )


FAMILY = Family(
    model_types=("lfm2", "lfm2_vl"),
    architectures=("Lfm2ForCausalLM", "Lfm2VlForConditionalGeneration"),
    defaults={
        "max_position_embeddings": 128_000,
        "num_key_value_heads": 8,
        "conv_L_cache": 3,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    },
    build=build,
    tied_with_images=True,
)
