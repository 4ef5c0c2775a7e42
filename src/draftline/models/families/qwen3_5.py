"""Qwen3.5: gated delta nets, with gated attention in every fourth layer. Norms are stored less one,
but for a delta net's own."""

from collections.abc import Callable

from draftline.models.decoder import Decoder, Family
from draftline.models.rope import read_rope
from draftline.models.spec import DeltaNet, Layer, ModelSpec, Sublayer


def build(
    decoder: Decoder, feed_forward: Callable[[Decoder, int], Sublayer] = Decoder.mlp
) -> ModelSpec:
    config, known = decoder.config, ("full_attention", "linear_attention")
    if decoder.activation != "silu":
        raise config.unsupported("hidden_act")
    rope, bias = read_rope(config, decoder.head_dim, partial=True), config.flag("attention_bias")
    is_linear = decoder.all_but_every(config.count("full_attention_interval", 4))
    layer_types = decoder.layer_types(known, [known[flag] for flag in is_linear])

    def layer(index: int, layer_type: str) -> Layer:
        mixer: Sublayer
        if layer_type == "linear_attention":
            mixer = _delta_net(decoder, index)
        else:
            mixer = decoder.attention(
                index,
                rope,
                0,
                qkv_bias=bias,
                output_bias=bias,
                head_norms=True,
                norm_offset=1,
                gated=True,
            )
        return decoder.layer(index, mixer, feed_forward(decoder, index), norm_offset=1)

    layers = (layer(index, layer_type) for index, layer_type in enumerate(layer_types))
    return decoder.model(layers, norm_offset=1)


def _delta_net(decoder: Decoder, index: int) -> DeltaNet:
    config, hidden = decoder.config, decoder.hidden_size
    for key in _SIZES:
        if config.count(key) > 4096:
            raise config.invalid(key, "at most 4096")
    key_heads, heads, key_dim, value_dim = map(config.count, _SIZES)
    if heads % key_heads:
        raise config.invalid("linear_num_value_heads", f"a multiple of the {key_heads} key heads")
    # GGUF's order of heads has a name of its own, so that no adapter is merged into the wrong rows.
    tiled = config.flag("linear_value_heads_tiled")
    module = "tiled_linear_attn" if tiled else "linear_attn"
    values = heads * value_dim
    channels = 2 * key_heads * key_dim + values
    parts = {"qkv": channels, "z": values, "b": heads, "a": heads}
    return DeltaNet(
        input=decoder.linear(
            index, {f"{module}.in_proj_{name}": size for name, size in parts.items()}, hidden
        ),
        output=decoder.linear(index, {f"{module}.out_proj": hidden}, values),
        key_heads=key_heads,
        value_heads=heads,
        key_dim=key_dim,
        value_dim=value_dim,
        tiled=tiled,
        convolution=decoder.weight(
            index, f"{module}.conv1d.weight", channels, 1, decoder.taps("linear_conv_kernel_dim")
        ),
        log_rates=decoder.weight(index, f"{module}.A_log", heads),
        time_bias=decoder.weight(index, f"{module}.dt_bias", heads),
        norm=decoder.norm(index, f"{module}.norm", value_dim),
    )


_SIZES = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}

FAMILY = Family(
    model_types=("qwen3_5", "qwen3_5_text"),
    architectures=("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"),
    defaults={
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
        **_SIZES,
    },
    build=build,
)
