"""SmolLM3: Llama with no RoPE in some layers, which are those that may have a sliding window."""

from draftline.models.decoder import Decoder, Family
from draftline.models.spec import ModelSpec


def build(decoder: Decoder) -> ModelSpec:
    config = decoder.config
    usual = decoder.all_but_every(config.count("no_rope_layer_interval", 4))
    # In spite of its name, this holds 1 for a layer that has RoPE.
    use_rope = config.entries("no_rope_layers", decoder.depth, int, usual)
    sliding = [not flag for flag in use_rope] if config.flag("use_sliding_window") else None
    windows, rope = decoder.windows(sliding), decoder.rope()
    bias, mlp_bias = config.flag("attention_bias"), config.flag("mlp_bias")
    return decoder.model(
        decoder.layer(
            index,
            decoder.attention(
                index, rope if use_rope[index] else None, window, qkv_bias=bias, output_bias=bias
            ),
            decoder.mlp(index, bias=mlp_bias),
        )
        for index, window in enumerate(windows)
    )


FAMILY = Family(
    model_types=("smollm3",),
    architectures=("SmolLM3ForCausalLM",),
    defaults={
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
    build=build,
)
