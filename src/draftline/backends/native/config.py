"""Reads config.json into the few numbers that the layer loop needs, and refuses what it cannot."""

from dataclasses import dataclass

from draftline.backends.native._kernels import Activation
from draftline.backends.native.families import FAMILIES, Family
from draftline.backends.native.rope import Rope, read_rope
from draftline.backends.native.settings import Settings
from draftline.checkpoint.files import USE_ORIGINAL, ModelFiles
from draftline.errors import UnsupportedError

_ACTIVATIONS = {
    "silu": Activation.silu,
    "swish": Activation.silu,
    "gelu_pytorch_tanh": Activation.gelu_tanh,
}

# Options that alter the arithmetic in models derived from these families, and the values that
# leave it alone. Other keys are unrelated to the forward pass.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "rope_interleaved": (False,),
    "rope_traditional": (False,),
    "use_mrope": (False,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "attention_chunk_size": (),
    "attention_multiplier": (),
    "clip_qkv": (),
    "dual_chunk_attention_config": (),
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "logit_scale": (1,),
    "logits_scaling": (1,),
}


@dataclass(frozen=True)
class LayerConfig:
    window: int  # 0 is full attention
    rope: Rope | None


@dataclass(frozen=True)
class Config:
    family: Family
    vocab_size: int
    context_length: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[LayerConfig, ...]
    norm_epsilon: float
    embedding_scale: float
    query_scale: float
    activation: Activation
    tied: bool
    qkv_bias: bool
    attention_out_bias: bool
    mlp_bias: bool


def read_config(files: ModelFiles) -> Config:
    return config_from(Settings(files.name, files.config))


def config_from(settings: Settings) -> Config:
    family, config = _text_model(settings)
    for key, neutral in _NEUTRAL.items():
        if config.get(key) is not None and config.get(key) not in neutral:
            raise config.unsupported(key)
    key = "hidden_activation" if family.gemma else "hidden_act"
    if (activation := _ACTIVATIONS.get(str(config.get(key, "silu")))) is None:
        raise config.unsupported(key)

    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of num_attention_heads, {heads}")
    head_dim = config.count("head_dim", hidden_size // heads)
    if head_dim % 2 or head_dim > 4096:
        raise config.invalid("head_dim", "even, and at most 4096")
    layers = _layers(family, config, head_dim)
    on = {switch for switch in family.switches if config.flag(switch)}
    return Config(
        family=family,
        vocab_size=config.count("vocab_size"),
        context_length=max(
            (layer.rope.context_length for layer in layers if layer.rope),
            default=config.count("max_position_embeddings"),
        ),
        hidden_size=hidden_size,
        mlp_size=config.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        layers=layers,
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        embedding_scale=hidden_size**0.5 if family.gemma else 1,
        query_scale=(config.number("query_pre_attn_scalar") if family.gemma else head_dim) ** -0.5,
        activation=activation,
        tied=config.flag("tie_word_embeddings"),
        qkv_bias=family.qkv_bias or "attention_bias" in on,
        attention_out_bias="attention_bias" in on,
        mlp_bias="mlp_bias" in on,
    )


def _text_model(config: Settings) -> tuple[Family, Settings]:
    """The family, and the settings of the language model with the family's defaults filled in."""
    if details := config.get("quantization_config"):
        method = details.get("quant_method") if isinstance(details, dict) else None
        raise UnsupportedError(
            f"{config.model} is quantised with {str(method or 'another tool').upper()}, "
            "which the native back end does not read",
            f"{USE_ORIGINAL}, or the PyTorch back end",
        )
    kind, values = str(config.get("model_type")), dict(config.values)
    if kind == "gemma3":  # it takes images too
        kind = "gemma3_text"
        outer = {"tie_word_embeddings": config.get("tie_word_embeddings"), "model_type": kind}
        values = config.section("text_config") | outer
    classes = config.get("architectures") or []
    if not isinstance(classes, list):
        raise config.invalid("architectures", "a list")
    family = FAMILIES.get(kind)
    others = [name for name in classes if not family or name not in family.classes]
    if not family or others:
        raise UnsupportedError(
            f"{config.model} has the architecture {others[0] if others else kind}, which the "
            "native back end does not implement"
        )
    # A null turns these off, and leaves any other to its default.
    kept = ("num_key_value_heads", "sliding_window")
    values = {key: value for key, value in values.items() if value is not None or key in kept}
    return family, Settings(config.model, {**family.defaults, **values})


def _layers(family: Family, config: Settings, head_dim: int) -> tuple[LayerConfig, ...]:
    count = config.count("num_hidden_layers")
    if count > 4096:
        raise config.invalid("num_hidden_layers", "at most 4096")
    sliding = family.sliding(config, count)
    windows = {"full_attention": 0}
    if sliding is not None and config.get("sliding_window") is not None:
        windows["sliding_attention"] = config.count("sliding_window")
    usual = [list(windows)[-1 if slides else 0] for slides in sliding or [False] * count]
    types = config.each("layer_types", count, str, usual)
    if not windows.keys() >= set(types):
        raise config.unsupported("layer_types")
    ropes = {name: read_rope(config, head_dim, name) for name in set(types)}
    return tuple(
        LayerConfig(windows[name], ropes[name] if turns else None)
        for name, turns in zip(types, family.turning(config, count), strict=True)
    )
