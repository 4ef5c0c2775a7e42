"""Gemma 4's text model. Its full-attention layers have wider heads than those with a window. The
small sizes add per-layer embeddings, and their last layers read earlier layers' keys and values.
Where there are experts, they run beside the MLP."""

from dataclasses import replace
from functools import cache, partial

from draftline.models.decoder import Decoder, Family
from draftline.models.rope import read_rope
from draftline.models.spec import (
    Attention,
    Block,
    Layer,
    Linear,
    ModelSpec,
    Norm,
    PerLayerGate,
    PerLayerInput,
    Rope,
    Sum,
    TokenInput,
)

_USUAL_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}
_KV_TENSORS = ("k_proj.weight", "v_proj.weight", "k_norm.weight", "k_proj.bias", "v_proj.bias")


def build(decoder: Decoder) -> ModelSpec:
    config, depth = decoder.config, decoder.depth
    if config.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise config.unsupported("use_bidirectional_attention")
    windows = [*decoder.windows(decoder.all_but_every(6))[:-1], 0]
    first_shared = depth - config.count("num_kv_shared_layers", 0, lowest=0)
    sources = {window: index for index, window in enumerate(windows[: max(first_shared, 0)])}
    if sources.keys() != set(windows):
        raise config.invalid("num_kv_shared_layers", "few enough to leave a layer of each type")
    sized = _sized_decoders(decoder, windows)

    @cache
    def rope(slides: bool, head_dim: int) -> Rope:
        layer_type = "sliding_attention" if slides else "full_attention"
        return read_rope(
            config, head_dim, config.section("rope_parameters").section(layer_type).values
        )

    def layer(index: int, window: int) -> Layer:
        own, kv_layer = sized[index], sources[window] if index >= first_shared else None
        source = sized[index if kv_layer is None else kv_layer]
        if (own.kv_heads, own.head_dim) != (source.kv_heads, source.head_dim):
            raise config.invalid("per_layer_config", "the same for layers that share their keys")
        attention = _attention(own, index, rope(window > 0, own.head_dim), window, kv_layer)
        if kv_layer is not None and config.flag("use_double_wide_mlp"):
            own = own.updated({"intermediate_size": 2 * config.count("intermediate_size")})
        return _layer(own, index, attention)

    layers = (layer(index, window) for index, window in enumerate(windows))
    spec = decoder.model(layers, embedding_scale=decoder.hidden_size**0.5)
    cap_key = "final_logit_softcapping"
    return replace(
        spec,
        input=_input(decoder, spec.input),
        logit_cap=config.number(cap_key) if config.get(cap_key) else 0,
        unused=frozenset(
            decoder.weight(index, f"self_attn.{name}").name
            for index in range(first_shared, depth)
            for name in _KV_TENSORS
        ),
    )


def _sized_decoders(decoder: Decoder, windows: list[int]) -> list[Decoder]:
    """One for each layer. Older configs give the sizes of all full-attention layers at once."""
    config = decoder.config
    if "per_layer_config" not in config:
        sizes = {"head_dim": config.count("global_head_dim", 512)}
        if config.flag("attention_k_eq_v"):
            sizes["num_key_value_heads"] = config.count(
                "num_global_key_value_heads", decoder.kv_heads
            )
        return [decoder if window else decoder.updated(sizes) for window in windows]
    section, decoders = config.section("per_layer_config"), [decoder] * decoder.depth
    for key in section.values:
        values = section.section(key).values
        if not (key.isdecimal() and len(key) < 9 and int(key) < decoder.depth):
            raise config.invalid("per_layer_config", "keyed by the layers' numbers")
        if values.keys() - {"head_dim", "num_key_value_heads"}:
            raise config.unsupported("per_layer_config")
        decoders[int(key)] = decoder.updated(values)
    return decoders


def _attention(
    decoder: Decoder, index: int, rope: Rope, window: int, kv_layer: int | None
) -> Attention:
    config = decoder.config
    bias, keys_as_values = (
        config.flag("attention_bias"),
        config.flag("attention_k_eq_v") and not window,
    )
    usual = decoder.attention(
        index, rope, window, qkv_bias=bias, output_bias=bias, head_norms=True, scale=1
    )
    parts = 1 if kv_layer is not None else 2 if keys_as_values else 3
    return replace(
        usual,
        qkv=Linear(usual.qkv.weights[:parts], usual.qkv.biases[:parts]),
        key_norm=usual.key_norm if kv_layer is None else None,
        value_norm_epsilon=config.number("rms_norm_eps", 1e-6),
        keys_as_values=keys_as_values,
        kv_layer=kv_layer,
    )


def _layer(decoder: Decoder, index: int, attention: Attention) -> Layer:
    norm, hidden = partial(decoder.norm, index), decoder.hidden_size
    mixer = Block(norm("input_layernorm"), attention, norm("post_attention_layernorm"))
    post_norm, scalar = norm("post_feedforward_layernorm"), decoder.weight(index, "layer_scalar", 1)
    feed_forward = Block(norm("pre_feedforward_layernorm"), decoder.mlp(index), post_norm)
    if decoder.config.flag("enable_moe_block"):
        dense = replace(feed_forward, post_norm=norm("post_feedforward_layernorm_1"))
        feed_forward = Block(None, Sum((dense, _experts(decoder, index))), post_norm)
    if not (width := _per_layer_width(decoder)):
        return Layer(mixer, replace(feed_forward, residual_scale=scalar))
    gate = PerLayerGate(
        decoder.linear(index, {"per_layer_input_gate": width}, hidden),
        decoder.linear(index, {"per_layer_projection": hidden}, width),
        decoder.activation,
        index,
    )
    last = Block(None, gate, norm("post_per_layer_input_norm"), residual_scale=scalar)
    return Layer(mixer, feed_forward, last)


def _experts(decoder: Decoder, index: int) -> Block:
    experts, hidden = decoder.moe(index, top_k_key="top_k_experts"), decoder.hidden_size
    norm = decoder.norm(index, "pre_feedforward_layernorm_2")
    router_scale = decoder.weight(index, "router.scale", hidden)
    experts = replace(
        experts,
        router_norm=Norm(router_scale, norm.epsilon, scale=hidden**-0.5),
        expert_norm=norm,
        expert_scales=decoder.weight(index, "router.per_expert_scale", experts.count),
    )
    return Block(None, experts, decoder.norm(index, "post_feedforward_layernorm_2"))


def _per_layer_width(decoder: Decoder) -> int:
    return decoder.config.count("hidden_size_per_layer_input", lowest=0)


def _input(decoder: Decoder, tokens: TokenInput) -> TokenInput:
    if not (width := _per_layer_width(decoder)):
        return tokens
    key, total = "vocab_size_per_layer_input", decoder.depth * width
    if (rows := decoder.config.count(key)) < tokens.embedding.shape[0]:
        raise decoder.config.unsupported(key)
    return PerLayerInput(
        embedding=tokens.embedding,
        scale=tokens.scale,
        table=decoder.weight(None, "embed_tokens_per_layer.weight", rows, total),
        projection=decoder.linear(None, {"per_layer_model_projection": total}, decoder.hidden_size),
        norm=decoder.norm(None, "per_layer_projection_norm", width),
    )


FAMILY = Family(
    model_types=("gemma4", "gemma4_text"),
    architectures=("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"),
    defaults={
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "sliding_window": 512,
        "rope_parameters": _USUAL_ROPES,
        "tie_word_embeddings": True,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262_144,
    },
    build=build,
    implements=("final_logit_softcapping", "use_bidirectional_attention"),
    activation_key="hidden_activation",
    tied_with_images=True,
)
