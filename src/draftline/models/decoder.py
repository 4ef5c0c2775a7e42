"""What a family's file is written with: blocks under transformers' usual names and config keys."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

from draftline.checkpoint.config import Config
from draftline.checkpoint.experts import MAX_EXPERTS
from draftline.models.rope import read_rope
from draftline.models.spec import (
    Activation,
    Attention,
    Block,
    Layer,
    Linear,
    Mlp,
    ModelSpec,
    Moe,
    Norm,
    Rope,
    Sublayer,
    TokenInput,
    Weight,
)

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_MAX_TAPS = 8  # as in the extension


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
    tied_with_images: bool = False
    """What transformers assumes for `tie_word_embeddings` in a model that takes images too."""


class Decoder:
    """One config's sizes. Its methods make the blocks of layer `index`."""

    def __init__(self, config: Config, activation_key: str, prefix: str) -> None:
        self.config, self._activation_key, self._prefix = config, activation_key, prefix
        if (activation := _ACTIVATIONS.get(str(config.get(activation_key, "silu")))) is None:
            raise config.unsupported(activation_key)
        self.activation = activation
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

    def updated(self, values: Mapping[str, object]) -> "Decoder":
        """For layers that have sizes of their own."""
        return Decoder(self.config.updated(values), self._activation_key, self._prefix)

    def layer_types(self, known: Container[str], usual: list[str] | None) -> list[str]:
        layer_types = self.config.entries("layer_types", self.depth, str, usual)
        if not all(layer_type in known for layer_type in layer_types):
            raise self.config.unsupported("layer_types")
        return layer_types

    def windows(self, sliding: Sequence[bool] | None = None) -> list[int]:
        """Each layer's sliding window, or 0. `sliding` says which layers have one unless
        `layer_types` does, and is None if none may."""
        config, windows = self.config, {"full_attention": 0}
        if sliding is not None and config.get("sliding_window") is not None:
            windows["sliding_attention"] = config.count("sliding_window")
        usual = [list(windows)[-1 if slides else 0] for slides in sliding or [False] * self.depth]
        return [windows[layer_type] for layer_type in self.layer_types(windows, usual)]

    def all_but_every(self, interval: int) -> list[bool]:
        """For each layer, False if it is the last of a run of `interval`."""
        return [(index + 1) % interval != 0 for index in range(self.depth)]

    def rope(self) -> Rope:
        return read_rope(self.config, self.head_dim)

    def weight(self, index: int | None, name: str, *shape: int) -> Weight:
        """With no `index`, one that belongs to no layer."""
        return Weight(self._prefix + ("" if index is None else f"layers.{index}.") + name, shape)

    def norm(
        self, index: int | None, name: str, size: int | None = None, offset: float = 0
    ) -> Norm:
        weight = self.weight(index, f"{name}.weight", size or self.hidden_size)
        return Norm(weight, self.config.number("rms_norm_eps", 1e-6), offset)

    def linear(
        self,
        index: int | None,
        outputs: Mapping[str, int],
        inputs: int,
        bias: bool = False,
        experts: tuple[int, ...] = (),
    ) -> Linear:
        """`outputs` has the name of each module that is fused, and its size."""
        parts = [(name, (*experts, size)) for name, size in outputs.items()]
        return Linear(
            tuple(self.weight(index, f"{name}.weight", *shape, inputs) for name, shape in parts),
            tuple(self.weight(index, f"{name}.bias", *shape) for name, shape in parts if bias),
        )

    def taps(self, key: str) -> int:
        if self.config.count(key) > _MAX_TAPS:
            raise self.config.unsupported(key)
        return self.config.count(key)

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
        gated: bool = False,
    ) -> Attention:
        """With `fused`, the queries, keys and values are stored as one matrix."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        sizes = {"q": queries * (1 + gated), "k": keys, "v": keys}
        sizes = {"qkv": sum(sizes.values())} if fused else sizes
        parts = {f"self_attn.{name}_proj": size for name, size in sizes.items()}
        query_norm, key_norm = (
            self.norm(index, f"self_attn.{name}", self.head_dim, norm_offset)
            if head_norms
            else None
            for name in ("q_norm", "k_norm")
        )
        return Attention(
            qkv=self.linear(index, parts, self.hidden_size, qkv_bias),
            output=self.linear(index, {"self_attn.o_proj": self.hidden_size}, queries, output_bias),
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            scale=scale or self.head_dim**-0.5,
            rope=rope,
            window=window,
            query_norm=query_norm,
            key_norm=key_norm,
            gated=gated,
        )

    def mlp(
        self,
        index: int,
        *,
        bias: bool = False,
        fused: bool = False,
        module: str = "mlp",
        size_key: str = "intermediate_size",
        experts: tuple[int, ...] = (),
    ) -> Mlp:
        """With `fused`, the gate and up projections are stored as one matrix."""
        hidden, inner = self.hidden_size, self.config.count(size_key)
        sizes = {"gate_up": 2 * inner} if fused else {"gate": inner, "up": inner}
        parts = {f"{module}.{name}_proj": size for name, size in sizes.items()}
        return Mlp(
            self.linear(index, parts, hidden, bias, experts),
            self.linear(index, {f"{module}.down_proj": hidden}, inner, bias, experts),
            self.activation,
        )

    def moe(
        self,
        index: int,
        size_key: str = "moe_intermediate_size",
        *,
        top_k_key: str = "num_experts_per_tok",
        bias: bool = False,
    ) -> Moe:
        """Its tensors have the names that `stack_experts` gives."""
        config = self.config
        count_key = "num_local_experts" if "num_local_experts" in config else "num_experts"
        if (count := config.count(count_key)) > MAX_EXPERTS:
            raise config.invalid(count_key, f"at most {MAX_EXPERTS}")
        if config.count(top_k_key) > count:
            raise config.invalid(top_k_key, f"at most {count_key}, {count}")
        return Moe(
            router=self.linear(index, {"mlp.gate": count}, self.hidden_size, bias),
            experts=self.mlp(
                index, bias=bias, module="mlp.experts", size_key=size_key, experts=(count,)
            ),
            top_k=config.count(top_k_key),
        )

    def layer(
        self, index: int, mixer: Sublayer, feed_forward: Sublayer, norm_offset: float = 0
    ) -> Layer:
        """Llama's arrangement: a norm before each sublayer, and none after."""
        return Layer(
            Block(self.norm(index, "input_layernorm", offset=norm_offset), mixer),
            Block(self.norm(index, "post_attention_layernorm", offset=norm_offset), feed_forward),
        )

    def model(
        self, layers: Iterable[Layer], *, embedding_scale: float = 1, norm_offset: float = 0
    ) -> ModelSpec:
        config, layers = self.config, tuple(layers)
        mixers = (layer.mixer.sublayer for layer in layers)
        ropes = [mixer.rope for mixer in mixers if isinstance(mixer, Attention) and mixer.rope]
        table = config.count("vocab_size"), self.hidden_size
        embedding = self.weight(None, "embed_tokens.weight", *table)
        return ModelSpec(
            input=TokenInput(embedding=embedding, scale=embedding_scale),
            layers=layers,
            final_norm=self.norm(None, "norm", offset=norm_offset),
            output=Weight("lm_head.weight", table),
            tied=config.flag("tie_word_embeddings"),
            context_length=max(
                (rope.context_length for rope in ropes),
                default=config.count("max_position_embeddings"),
            ),
        )
