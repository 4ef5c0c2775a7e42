"""Finds the family for a config, and binds its spec to a checkpoint's tensors."""

import pkgutil
from functools import cache
from importlib import import_module

import numpy as np

from draftline.checkpoint.config import Config
from draftline.checkpoint.experts import stack_experts
from draftline.checkpoint.tensors import Tensor, Tensors
from draftline.errors import USE_ORIGINAL, UnsupportedError
from draftline.models import families
from draftline.models.decoder import Decoder, Family
from draftline.models.spec import ModelSpec, Weight, parts_of

# Keys that alter the arithmetic in models derived from these families, and the values that leave
# it alone. Any other value is refused, unless the family implements the key.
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
_NULL_TURNS_OFF = ("num_key_value_heads", "sliding_window")  # any other null means the default


def read_spec(config: Config, prefix: str = "model.", max_context: int | None = None) -> ModelSpec:
    """Raises UnsupportedError for what PyTorch may still run. `prefix` begins tensors' names."""
    family = _family_of(config)
    text = _with_tied_tables(config, family)
    if text_type := text.get("model_type"):
        family = _family_of(Config(config.model, {"model_type": text_type}))
    given = text.values.items()
    values = {key: value for key, value in given if value is not None or key in _NULL_TURNS_OFF}
    config = config.with_values({**family.defaults, **values, "max_context": max_context})
    for key, neutral in _NEUTRAL.items():
        if config.get(key) not in (None, *neutral) and key not in family.implements:
            raise config.unsupported(key)
    return family.build(Decoder(config, family.activation_key, prefix))


def text_config(config: Config) -> Config:
    """The language model's, in a model that takes images too."""
    return config.section("text_config") if config.get("text_config") else config


def bind(spec: ModelSpec, tensors: Tensors) -> dict[str, Tensor]:
    """A tensor for each of the spec's weights, by name. None may be missing or left over."""
    kept = {name: tensor for name, tensor in tensors.left.items() if name not in spec.unused}
    tensors.left = stack_experts(kept)
    embedding, output = spec.input.embedding, spec.output
    tables = [embedding, output]
    if spec.tied:
        tables = [table for table in tables if table.name in tensors] or [embedding]
    stored = [tensors.take(table.name, *table.shape) for table in tables]
    # Some tied checkpoints store both tables. As in transformers, ones that differ stay apart.
    if spec.tied and (len(stored) == 1 or _same_values(*stored)):
        stored = [stored[0], stored[0]]
    bound = dict(zip((embedding.name, output.name), stored, strict=True))
    for weight in parts_of(spec, Weight):
        if weight.name not in bound:
            bound[weight.name] = tensors.take(weight.name, *weight.shape)
    tensors.check_all_taken(harmless=r"(?!model\.|lm_head\.)|.*rotary_emb")  # such as other heads
    return bound


@cache
def _families() -> dict[str, Family]:
    modules = pkgutil.iter_modules(families.__path__, f"{families.__name__}.")
    found = [import_module(module.name).FAMILY for module in modules]
    return {model_type: family for family in found for model_type in family.model_types}


def _with_tied_tables(config: Config, family: Family) -> Config:
    """The text config, in which the outer one says whether the tables are tied."""
    if not config.get("text_config"):
        return config
    text, key = text_config(config), "tie_word_embeddings"
    return text.updated({key: config.flag(key, family.tied_with_images or text.flag(key))})


def _family_of(config: Config) -> Family:
    details = config.get("quantization_config")
    method = details.get("quant_method") if isinstance(details, dict) else None
    if details and (method, config.get("model_type")) != ("mxfp4", "gpt_oss"):
        raise UnsupportedError(
            f"{config.model} is quantised with {str(method or 'another tool').upper()}, "
            "which the native back end does not read",
            f"{USE_ORIGINAL}, or the PyTorch back end",
        )
    model_type, classes = str(config.get("model_type")), config.get("architectures") or []
    if not isinstance(classes, list):
        raise config.invalid("architectures", "a list")
    family = _families().get(model_type)
    others = [name for name in classes if not family or name not in family.architectures]
    if not family or others:
        raise UnsupportedError(
            f"{config.model} has the architecture {others[0] if others else model_type}, which the "
            "native back end does not implement"
        )
    return family


def _same_values(first: Tensor, second: Tensor) -> bool:
    rows = first.shape[0]
    spans = ((start, min(start + 1024, rows)) for start in range(0, rows, 1024))
    return all(
        np.array_equal(first.read(*span).view(np.uint8), second.read(*span).view(np.uint8))
        for span in spans
    )
