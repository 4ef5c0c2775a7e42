"""EAGLE heads (Li et al. 2024, 2025): versions 1 and 2, and both layouts of version 3.

Tensors go by their names in the `speculators` layout, whichever they were stored in.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from draftline.backends.native.config import Config, LayerConfig, config_from
from draftline.backends.native.settings import Settings
from draftline.backends.native.tensors import Tensor, Tensors
from draftline.errors import ModelError, UnsupportedError

FINAL = -1
"""Among a target's layers, the output of its final norm."""


@dataclass(frozen=True, kw_only=True)
class EagleDesign:
    decoder: Config
    third: bool
    """Version 3 mixes several of the target's layers once, and its attention reads the token. The
    earlier ones mix one state with the token at every step."""
    target_layers: tuple[int, ...]
    target_size: int
    draft_vocab_size: int
    fc_bias: bool = False
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every tensor but the embedding and the output matrix."""
        hidden, joined = self.decoder.hidden_size, len(self.target_layers) * self.target_size
        shapes: dict[str, tuple[int, ...]] = {
            "fc.weight": (hidden, joined if self.third else 2 * hidden)
        }
        if self.fc_bias:
            shapes["fc.bias"] = (hidden,)
        if self.third:
            shapes["norm.weight"] = (hidden,)
        if self.norm_before_fc:
            shapes["input_norm.weight"] = (joined,)
        for index in range(len(self.target_layers) * self.fc_norm):
            shapes[f"fc_norm.{index}.weight"] = (self.target_size,)
        for index in range(len(self.decoder.layers)):
            shapes |= {f"layers.{index}.{name}": it for name, it in self._layer(index).items()}
        return shapes

    def _layer(self, index: int) -> dict[str, tuple[int, ...]]:
        config, hidden, joins = self.decoder, self.decoder.hidden_size, self.third and index == 0
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        width = 2 * hidden if joins else hidden
        linears = {
            "self_attn.q_proj": (queries, width, config.qkv_bias),
            "self_attn.k_proj": (keys, width, config.qkv_bias),
            "self_attn.v_proj": (keys, width, config.qkv_bias),
            "self_attn.o_proj": (hidden, queries, config.attention_out_bias),
            "mlp.gate_proj": (config.mlp_size, hidden, config.mlp_bias),
            "mlp.up_proj": (config.mlp_size, hidden, config.mlp_bias),
            "mlp.down_proj": (hidden, config.mlp_size, config.mlp_bias),
        }
        norms = {"post_attention_layernorm": hidden}
        norms |= {"input_layernorm": hidden} if self.third or index else {}
        norms |= {"hidden_norm": hidden} if joins else {}
        if config.family.head_norms:
            norms |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), config.head_dim)
        shapes: dict[str, tuple[int, ...]] = {f"{name}.weight": (it,) for name, it in norms.items()}
        for name, (outputs, inputs, bias) in linears.items():
            shapes[f"{name}.weight"] = (outputs, inputs)
            shapes |= {f"{name}.bias": (outputs,)} if bias else {}
        return shapes


@dataclass(frozen=True)
class Eagle:
    design: EagleDesign
    tensors: dict[str, Tensor]
    """Where it has no `embed_tokens.weight` or `lm_head.weight`, it uses the target's."""
    vocabulary: NDArray[np.int64] | None
    """The target's id for each of its logits, if they are not the same."""


def usual_layers(target_layers: int) -> tuple[int, int, int]:
    """The inputs of a low, a middle and a high layer."""
    return min(2, target_layers - 1), target_layers // 2, max(target_layers - 3, 0)


def first_design(config: Settings) -> EagleDesign:
    decoder = _decoder(config)
    return EagleDesign(
        decoder=replace(decoder, qkv_bias=decoder.qkv_bias or config.flag("qkv_bias")),
        third=False,
        target_layers=(FINAL,),
        target_size=decoder.hidden_size,
        draft_vocab_size=decoder.vocab_size,
        fc_bias=config.flag("bias", True),
    )


def third_design(config: Settings, target_layers: int) -> EagleDesign:
    inner = config.section("transformer_layer_config")
    decoder = _decoder(Settings(config.model, {"model_type": "qwen3"} | inner) if inner else config)
    key = "eagle_aux_hidden_state_layer_ids"
    layers = config.get(key, config.section("eagle_config").get(key))
    layers = list(usual_layers(target_layers)) if layers is None else layers
    if not isinstance(layers, list) or not layers or any(type(it) is not int for it in layers):
        raise config.invalid(key, "a list of layers")
    if config.flag("norm_before_fc") and config.flag("fc_norm"):
        raise config.invalid("fc_norm", "false where norm_before_fc is true")
    return EagleDesign(
        decoder=decoder,
        third=True,
        target_layers=tuple(layers),
        target_size=config.count("target_hidden_size", decoder.hidden_size),
        draft_vocab_size=config.count("draft_vocab_size", decoder.vocab_size),
        norm_before_residual=config.flag("norm_before_residual"),
        norm_before_fc=config.flag("norm_before_fc"),
        fc_norm=config.flag("fc_norm"),
        norm_output=config.flag("norm_output"),
    )


def read_eagle(design: EagleDesign, tensors: Tensors) -> Eagle:
    tensors.rename(r"^midlayer\.", "layers.0.")
    hidden, size = design.decoder.hidden_size, design.decoder.vocab_size
    shapes, reduced = design.shapes(), design.draft_vocab_size != size
    if "embed_tokens.weight" in tensors or hidden != design.target_size:
        shapes["embed_tokens.weight"] = (size, hidden)
    if design.third and ("lm_head.weight" in tensors or reduced or hidden != design.target_size):
        shapes["lm_head.weight"] = (design.draft_vocab_size, hidden)
    taken = {name: tensors.take(name, *shape) for name, shape in shapes.items()}
    vocabulary = None
    if reduced or "d2t" in tensors:
        offsets = tensors.take_integers("d2t", design.draft_vocab_size)
        vocabulary = tensors.checked_ids("d2t", np.arange(len(offsets)) + offsets, size)
    tensors.check_all_taken(harmless=r"t2d$|.*rotary_emb|verifier_")
    return Eagle(design, taken, vocabulary)


def _decoder(config: Settings) -> Config:
    """Its layers are Llama's or Qwen3's, whatever the target's are. It sees no further back than
    its own context, so a longer text is no obstacle."""
    slides = "sliding_attention" in config.get("layer_types", [])
    kind = "qwen3" if config.get("model_type") == "qwen3" else "mistral" if slides else "llama"
    values = {"model_type": kind, "architectures": None, "use_sliding_window": slides}
    try:
        decoder = config_from(Settings(config.model, {**config.values, **values}))
    except UnsupportedError as error:
        raise ModelError(f"{error.cause}, or for any head; use another head") from error
    layers = (LayerConfig(it.window or decoder.context_length, it.rope) for it in decoder.layers)
    return replace(decoder, layers=tuple(layers))
