"""Finds the most that a loaded model can do: trees, chains, or plain decoding alone."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import GenerationMixin

from draftline.backends.model import ModelInfo, SequenceInput, prefill
from draftline.backends.torch.chains import ChainModel, recurrent_bytes
from draftline.backends.torch.graphs import CudaRecorder, Graphs
from draftline.backends.torch.network import AttentionSpan, Network
from draftline.backends.torch.trees import TreeModel
from draftline.checkpoint.in_memory import unwrap
from draftline.errors import ModelError, UsageError
from draftline.logger import log
from draftline.sampling.logits import to_host

# transformers lists these as causal, but its generate() adds tokens of their own to each pass.
_OTHER_INPUTS = ("cpmant", "xlm", "xlnet")


def adapt(module: Any, name: str) -> TreeModel | ChainModel:
    base = unwrap(module)
    if base.config.model_type in _OTHER_INPUTS:
        raise ModelError(
            f"{name} does not predict the next token from the text alone; use another architecture"
        )
    if base.config.is_encoder_decoder or not isinstance(base, GenerationMixin):
        raise UsageError(
            f"{name} is a {type(base).__name__}, not a causal language model; "
            "load it with AutoModelForCausalLM"
        )
    if getattr(getattr(module, "active_peft_config", None), "is_prompt_learning", False):
        raise ModelError(
            f"{name} has an adapter that adds virtual tokens, which is not supported; "
            "use one that changes weights, such as LoRA"
        )
    network = Network(module, name)
    info, spans = network.measure(), network.spans()
    if spans is not None and (trees := _with_trees(network, info, spans)):
        if network.on_one_gpu:
            trees.use_graphs(Graphs(name, partial(CudaRecorder, network.device)))
        return trees
    chains = ChainModel(network, replace(info, supports_trees=False))
    if spans is not None and _supports_rollback(chains):
        return chains
    if spans is None and (recurrent := _with_recurrent_rollback(network, chains.info)):
        return recurrent
    whole = info.context_length
    return ChainModel(
        network, replace(info, supports_trees=False, supports_rollback=False, prefill_chunk=whole)
    )


def _with_trees(network: Network, info: ModelInfo, spans: list[AttentionSpan]) -> TreeModel | None:
    """Models outside transformers' attention interface make masks and biases of their own, some
    of which show only in a long text, where the trial would miss them."""
    if (
        not getattr(network.base, "_supports_attention_backend", False)
        or network.config._attn_implementation not in ("sdpa", "eager")  # noqa: SLF001
        or "position_ids" not in network.takes
    ):
        return None
    model = TreeModel(network, info, spans)
    try:
        return model if model.agrees_with_its_own_forward() else None
    except ModelError as error:
        log.debug("%s cannot take a tree:", network.name, exc_info=error)
        return None


def _with_recurrent_rollback(network: Network, info: ModelInfo) -> ChainModel | None:
    """The trial goes back and then on by several tokens, which must give a fresh pass's logits."""
    model, text = ChainModel(network, replace(info, state_bytes=1)), [1, 2, 3, 4, 7, 8, 9]
    cache = model.new_cache()
    try:
        prefill(cache, model, text[:3])
        model.forward([SequenceInput.chain(cache, [4, 5, 6])])
        cache.keep([0])
        (found,) = model.forward([SequenceInput.chain(cache, text[4:], [0, 1, 2])])
        (fresh,) = model.forward([SequenceInput.chain(model.new_cache(), text, [4, 5, 6])])
        state_bytes = recurrent_bytes(cache.past)
    except (ModelError, AttributeError) as error:
        log.debug("%s has no rollback:", network.name, exc_info=error)
        return None
    tolerance = 1e-3 if network.dtype == torch.float32 else 0.05
    error_size = (to_host(found.logits) - to_host(fresh.logits)).std()
    if state_bytes and error_size <= tolerance * to_host(fresh.logits).std():
        return ChainModel(network, replace(info, state_bytes=state_bytes))
    return None


def _supports_rollback(model: ChainModel) -> bool:
    cache = model.new_cache()
    try:
        model.forward([SequenceInput(cache, [1, 2, 3, 4, 5], [-1, 0, 0, 2, 1], [])])
        return bool(cache.past.get_seq_length() == len(cache.held))
    except (ModelError, AttributeError) as error:
        log.debug("%s has no rollback:", model.network.name, exc_info=error)
        return False
