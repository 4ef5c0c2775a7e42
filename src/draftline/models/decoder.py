"""What a family's file is written with: blocks under transformers' usual names and config keys."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from draftline.checkpoint.config import Config
from draftline.models.rope import read_rope
from draftline.models.spec import (
    Activation,
    Attention,
    Block,
    Layer,
    Linear,
    Mlp,
    ModelSpec,
    Norm,
    Rope,
    TokenInput,
    Weight,
)

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True, kw_only=True)
class Family:
    model_types: tuple[str, ...]
    architectures: tuple[str, ...]
    defaults: Mapping[str, object]
    """What transformers assumes where the config is silent."""
    build: Callable[["Decoder"], ModelSpec]
    implements: tuple[str, ...] = ()
    """Config keys that it honours, and that the registry would otherwise refuse."""
    activation_key: str = "hidden_act"
    text_config: Callable[[Config], Config] = lambda config: config
    """Finds the language model's config inside that of a model that takes images too."""


class Decoder:
    """One config's sizes. Its methods make the blocks of layer `index`."""

    def __init__(self, config: Config, activation_key: str, prefix: str) -> None:
        self.config, self._prefix = config, prefix
        if (activation := _ACTIVATIONS.get(str(config.get(activation_key, "silu")))) is None:
            raise config.unsupported(activation_key)
        self._activation = activation
        self.hidden_size = config.count("hidden_size")
        self.heads = heads = config.count("num_attention_heads")
        self.kv_heads = config.count("num_key_value_heads", heads)
        if heads % self.kv_heads:
            expected = f"a divisor of num_attention_heads, {heads}"
            raise config.invalid("num_key_value_heads", expected)
        self.head_dim = config.count("head_dim", self.hidden_size // heads)
        if self.head_dim % 2 or self.head_dim > 4096:
            raise config.invalid("head_dim", "even, and at most 4096")
        self.depth = config.count("num_hidden_layers")
        if self.depth > 4096:
            raise config.invalid("num_hidden_layers", "at most 4096")

    def windows(self, sliding: Sequence[bool] | None = None) -> list[int]:
        """Each layer's sliding window, or 0. `sliding` says which layers have one unless
        `layer_types` does, and is None if none may."""
        config, windows = self.config, {"full_attention": 0}
        if sliding is not None and config.get("sliding_window") is not None:
            windows["sliding_attention"] = config.count("sliding_window")
        usual = [list(windows)[-1 if slides else 0] for slides in sliding or [False] * self.depth]
        layer_types = config.entries("layer_types", self.depth, str, usual)
        if not windows.keys() >= set(layer_types):
            raise config.unsupported("layer_types")
        return [windows[layer_type] for layer_type in layer_types]

    def all_but_every(self, interval: int) -> list[bool]:
        """For each layer, False if it is the last of a run of `interval`."""
        return [(index + 1) % interval != 0 for index in range(self.depth)]

    def rope(self) -> Rope:
        return read_rope(self.config, self.head_dim)

    def norm(self, index: int, name: str, size: int | None = None, offset: float = 0) -> Norm:
        return self._norm(f"layers.{index}.{name}", size or self.hidden_size, offset)

    def attention(
        self,
        index: int,
        rope: Rope | None,
        window: int,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        fused: bool = False,
        head_norms: bool = False,
        norm_offset: float = 0,
        scale: float | None = None,
    ) -> Attention:
        """With `fused`, the queries, keys and values are stored as one matrix."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        parts = {"qkv": queries + 2 * keys} if fused else {"q": queries, "k": keys, "v": keys}
        query_norm, key_norm = (
            self.norm(index, f"self_attn.{name}", self.head_dim, norm_offset)
            if head_norms
            else None
            for name in ("q_norm", "k_norm")
        )
        return Attention(
            qkv=self._linear(index, "self_attn", parts, self.hidden_size, qkv_bias),
            output=self._linear(index, "self_attn", {"o": self.hidden_size}, queries, output_bias),
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            scale=scale or self.head_dim**-0.5,
            rope=rope,
            window=window,
            query_norm=query_norm,
            key_norm=key_norm,
        )

    def mlp(self, index: int, *, bias: bool = False, fused: bool = False) -> Mlp:
        """With `fused`, the gate and up projections are stored as one matrix."""
        inner = self.config.count("intermediate_size")
        parts = {"gate_up": 2 * inner} if fused else {"gate": inner, "up": inner}
        return Mlp(
            self._linear(index, "mlp", parts, self.hidden_size, bias),
            self._linear(index, "mlp", {"down": self.hidden_size}, inner, bias),
            self._activation,
        )

    def layer(self, index: int, attention: Attention, mlp: Mlp) -> Layer:
        """Llama's arrangement: a norm before each sublayer, and none after."""
        return Layer(
            Block(self.norm(index, "input_layernorm"), attention),
            Block(self.norm(index, "post_attention_layernorm"), mlp),
        )

    def model(
        self, layers: Iterable[Layer], *, embedding_scale: float = 1, norm_offset: float = 0
    ) -> ModelSpec:
        config, layers = self.config, tuple(layers)
        mixers = (layer.mixer.sublayer for layer in layers)
        ropes = [mixer.rope for mixer in mixers if isinstance(mixer, Attention) and mixer.rope]
        table = config.count("vocab_size"), self.hidden_size
        embedding = Weight(f"{self._prefix}embed_tokens.weight", table)
        return ModelSpec(
            input=TokenInput(embedding=embedding, scale=embedding_scale),
            layers=layers,
            final_norm=self._norm("norm", self.hidden_size, norm_offset),
            output=Weight("lm_head.weight", table),
            tied=config.flag("tie_word_embeddings"),
            context_length=max(
                (rope.context_length for rope in ropes),
                default=config.count("max_position_embeddings"),
            ),
        )

    def _norm(self, name: str, size: int, offset: float) -> Norm:
        epsilon = self.config.number("rms_norm_eps", 1e-6)
        return Norm(Weight(f"{self._prefix}{name}.weight", (size,)), epsilon, offset)

    def _linear(
        self, index: int, module: str, outputs: Mapping[str, int], inputs: int, bias: bool
    ) -> Linear:
        prefix = f"{self._prefix}layers.{index}.{module}"
        parts = [(f"{prefix}.{name}_proj", size) for name, size in outputs.items()]
        return Linear(
            tuple(Weight(f"{name}.weight", (size, inputs)) for name, size in parts),
            tuple(Weight(f"{name}.bias", (size,)) for name, size in parts if bias),
        )
