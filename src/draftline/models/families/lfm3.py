"""LFM3: LFM2 with a window in some attention layers, a gate on each head, and a norm after each
sublayer."""

from dataclasses import replace
from functools import cache

from draftline.models.decoder import Decoder, Family
from draftline.models.families import lfm2
from draftline.models.rope import read_rope
from draftline.models.spec import Attention, Block, Layer, ModelSpec, Rope, Sublayer

_CONV, _FULL, _SLIDING = "conv", "full_attention", "sliding_attention"
_USUAL_ROPES = {
    _SLIDING: {"rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6},
}


def build(decoder: Decoder) -> ModelSpec:
    config = decoder.config
    decoder = decoder.updated({"rms_norm_eps": config.number("norm_eps")})
    usual = [_CONV, *((_SLIDING, _CONV, _FULL, _CONV)[at % 4] for at in range(1, decoder.depth))]

    @cache
    def rope(layer_type: str) -> Rope:
        parameters = config.section("rope_parameters").section(layer_type).values
        return read_rope(config, decoder.head_dim, parameters)

    def block(index: int, name: str, sublayer: Sublayer) -> Block:
        has_post_norm = config.flag("use_sandwich_norm", True)
        post_norm = decoder.norm(index, f"post_{name}_norm") if has_post_norm else None
        return Block(decoder.norm(index, f"{name}_norm"), sublayer, post_norm)

    def layer(index: int, layer_type: str) -> Layer:
        mixer: Sublayer
        if layer_type == _CONV:
            mixer = lfm2.convolution(decoder, index)
        else:
            window = config.count("sliding_window") if layer_type == _SLIDING else 0
            mixer = _attention(decoder, index, rope(layer_type), window)
        mlp = lfm2.mlp(decoder, index, config.count("intermediate_size"))
        return Layer(block(index, "operator", mixer), block(index, "ffn", mlp))

    layer_types = decoder.layer_types((_CONV, _FULL, _SLIDING), usual)
    spec = decoder.model(layer(index, layer_type) for index, layer_type in enumerate(layer_types))
    return replace(spec, final_norm=decoder.norm(None, "embedding_norm"))


def _attention(decoder: Decoder, index: int, rope: Rope, window: int) -> Attention:
    bias = decoder.config.flag("attention_bias")
    plain = decoder.attention(index, rope, window, qkv_bias=bias, output_bias=bias, head_norms=True)
    if not decoder.config.flag("use_attention_gate", True):
        return plain
    gates = decoder.weight(index, "self_attn.g_proj.weight", decoder.heads, decoder.hidden_size)
    qkv = replace(plain.qkv, weights=(*plain.qkv.weights, gates))
    return replace(plain, qkv=qkv, head_gates=True)


FAMILY = Family(
    model_types=("lfm3", "lfm3_vl"),
    architectures=("Lfm3ForCausalLM", "Lfm3VlForConditionalGeneration"),
    defaults={
        "max_position_embeddings": 128_000,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "conv_L_cache": 7,
        "norm_eps": 1e-5,
        "sliding_window": 256,
        "rope_parameters": _USUAL_ROPES,
        "tie_word_embeddings": True,
    },
    build=build,
    tied_with_images=True,
)
