"""Reads config.json into the few numbers that the layer loop needs, and refuses what it cannot."""

from dataclasses import dataclass

from draftline.backends.native.rope import Rope, read_rope
from draftline.backends.native.settings import Settings
from draftline.errors import ModelError
from draftline.files import USE_ORIGINAL, ModelFiles


@dataclass(frozen=True)
class _Family:
    """A family's fixed traits, and what transformers assumes where its config is silent."""

    context_length: int
    kv_heads: int | None = None
    head_dim: int | None = None
    qkv_bias: bool = False
    head_norms: bool = False
    switches: tuple[str, ...] = ()


_FAMILIES = {
    "llama": _Family(2048, switches=("attention_bias", "mlp_bias")),
    "mistral": _Family(131_072, kv_heads=8),
    "qwen2": _Family(32_768, kv_heads=32, qkv_bias=True),
    "qwen3": _Family(32_768, 32, head_dim=128, head_norms=True, switches=("attention_bias",)),
}

# Options that alter the arithmetic in models derived from these families, and the values that
# leave it alone. Other keys are unrelated to the forward pass.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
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
class Config:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # for each layer; 0 is full attention
    norm_epsilon: float
    rope: Rope
    tied: bool
    qkv_bias: bool
    attention_out_bias: bool
    mlp_bias: bool
    head_norms: bool


def read_config(files: ModelFiles) -> Config:
    config = Settings(files.name, files.config)
    _refuse_quantised(config)
    family = _family(config)
    for key, neutral in _NEUTRAL.items():
        if config.get(key) is not None and config.get(key) not in neutral:
            raise config.unsupported(key)

    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    key = "num_key_value_heads"
    kv_heads = config.count(key, heads if key in config.values else family.kv_heads or heads)
    if heads % kv_heads:
        raise config.invalid(key, f"a divisor of num_attention_heads, {heads}")
    head_dim = config.count("head_dim", family.head_dim or hidden_size // heads)
    if head_dim % 2 or head_dim > 4096:
        raise config.invalid("head_dim", "even, and at most 4096")
    context_length = config.count("max_position_embeddings", family.context_length)
    on = {switch for switch in family.switches if config.flag(switch)}
    return Config(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden_size,
        mlp_size=config.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=_windows(config),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        rope=read_rope(config, head_dim, context_length),
        tied=config.flag("tie_word_embeddings"),
        qkv_bias=family.qkv_bias or "attention_bias" in on,
        attention_out_bias="attention_bias" in on,
        mlp_bias="mlp_bias" in on,
        head_norms=family.head_norms,
    )


def _refuse_quantised(config: Settings) -> None:
    if config.get("quantization"):
        raise ModelError(f"{config.model} is quantised for MLX, which is not read; {USE_ORIGINAL}")
    if details := config.get("quantization_config"):
        method = details.get("quant_method") if isinstance(details, dict) else None
        raise ModelError(
            f"{config.model} is quantised with {str(method or 'another tool').upper()}, "
            f"which is not read; {USE_ORIGINAL}"
        )


def _family(config: Settings) -> _Family:
    kind = str(config.get("model_type"))
    classes = config.get("architectures") or []
    if not isinstance(classes, list):
        raise config.invalid("architectures", "a list")
    others = [name for name in classes if str(name).lower() != f"{kind}forcausallm"]
    if kind not in _FAMILIES or others:
        raise ModelError(
            f"{config.model} has the architecture {others[0] if others else kind}, which is not "
            "supported; use a Llama, Mistral, Qwen2 or Qwen3 causal language model"
        )
    return _FAMILIES[kind]


def _windows(config: Settings) -> tuple[int, ...]:
    layers, kind = config.count("num_hidden_layers"), config.get("model_type")
    if layers > 4096:
        raise config.invalid("num_hidden_layers", "at most 4096")
    slides = kind == "mistral" or (kind != "llama" and config.flag("use_sliding_window"))
    window = 0
    if slides and config.values.get("sliding_window", 4096) is not None:
        window = config.count("sliding_window", 4096)

    types = config.get("layer_types")
    if types is None:
        first = 0 if kind == "mistral" else config.count("max_window_layers", 28, lowest=0)
        return tuple(window if layer >= first else 0 for layer in range(layers))
    if not isinstance(types, list) or len(types) != layers:
        raise config.invalid("layer_types", "a list with one entry for each layer")
    known = {"full_attention": 0} | ({"sliding_attention": window} if window else {})
    if not all(str(name) in known for name in types):
        raise config.unsupported("layer_types")
    return tuple(known[name] for name in types)
