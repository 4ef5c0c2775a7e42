"""Tiny random heads of the kinds that models ship with, made of transformers' own modules.

Each writer returns logits(the target's module, tokens, path). That runs the target afresh on all of
the tokens but the last, and then the head along the path, with no cache.
"""

from copy import deepcopy

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.cache_utils import DFlashCache
from transformers.modeling_layers import MtpLayer

from support.reference import randomise
from support.tiny import CONFIG, VOCAB, write_json

QWEN_NAMES = {
    "enorm.": "mtp.pre_fc_norm_embedding.",
    "hnorm.": "mtp.pre_fc_norm_hidden.",
    "eh_proj.": "mtp.fc.",
    "mtp_block.": "mtp.layers.0.",
    "post_norm.": "mtp.norm.",
}
MASK, BLOCK = 11, 6


def config_of(changes):
    return AutoConfig.for_model(**deepcopy(CONFIG | changes))


def renamed(tensors, names):
    """By the beginnings of their names."""
    return {
        next(
            (new + name[len(old) :] for old, new in names.items() if name.startswith(old)), name
        ): (tensor.detach().clone())
        for name, tensor in tensors.items()
    }


def add_tensors(folder, tensors):
    path = folder / "model.safetensors"
    save_file(load_file(path) | tensors, path, {"format": "pt"})


def mtp_layer(changes):
    """In the family's own classes, with full attention."""
    model = AutoModelForCausalLM.from_config(config_of(changes), attn_implementation="eager")
    types = getattr(model.config, "layer_types", None)
    index = types.index("full_attention") if types else model.config.num_hidden_layers - 1
    layers = model.model.layers
    return randomise(MtpLayer(model.config, type(layers[-1]), type(model.model.norm), index))


def run_mtp(layer, target, tokens, states):
    """The layer's outputs, for [batch, length] tokens that each follow one of `states`."""
    embeddings, length = target.model.embed_tokens(tokens), tokens.shape[1]
    positions = torch.arange(1, length + 1).expand_as(tokens)
    is_multimodal = target.config.model_type.startswith("qwen3_5")
    rope = target.model.rotary_emb(
        embeddings, positions.expand(3, -1, -1) if is_multimodal else positions
    )
    mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
    return layer(embeddings, states, rope, mask, positions, None)


def mtp_logits(layer):
    def logits(target, tokens, path):
        states = target.model(torch.tensor([tokens[:-1]])).last_hidden_state
        for depth in range(len(path) + 1):
            last = run_mtp(layer, target, torch.tensor([[*tokens[1:], *path[:depth]]]), states)[
                :, -1:
            ]
            states = torch.cat([states, last], 1)
        return target.lm_head(last)[0, 0]

    return logits


def qwen_mtp(folder, changes):
    """It goes into the target's own `folder`."""
    layer = mtp_layer(changes)
    add_tensors(folder, renamed(layer.state_dict(), QWEN_NAMES))
    return mtp_logits(layer)


def assistant(folder, changes, **own):
    """`changes` are those of its target."""
    text = CONFIG | changes | {"hidden_size": 40, "num_hidden_layers": 3, "num_kv_shared_layers": 3}
    text |= {
        "layer_types": ["sliding_attention"] * 2 + ["full_attention"],
        "enable_moe_block": False,
    }
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    text |= {"use_double_wide_mlp": False}
    kind = changes["model_type"].replace("text", "assistant")
    config = AutoConfig.for_model(kind, text_config=deepcopy(text), backbone_hidden_size=72, **own)
    module = randomise(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    if module.masked_embedding:
        module.masked_embedding.token_ordering.copy_(torch.randperm(VOCAB))
    module.save_pretrained(folder)

    def logits(target, tokens, path):
        output = target.model(
            torch.tensor([tokens[:-1]]), return_shared_kv_states=True, use_cache=False
        )
        state, position = output.last_hidden_state[:, -1:], torch.tensor([[len(tokens) - 1]])
        for token in (tokens[-1], *path):
            joined = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), state], -1)
            step = module(
                inputs_embeds=joined,
                position_ids=position,
                shared_kv_states=output.shared_kv_states,
            )
            state, found = step.last_hidden_state, step.logits[0, 0]
        return found.where(found > found.min(), -1e9) if module.masked_embedding else found

    return logits


def dflash(folder, layout="authors", window=None, layers=(0, 1)):
    """With a `window`, its first layer slides, and is causal in the layouts that make it so."""
    sizes = {key: CONFIG[key] for key in CONFIG if key not in ("model_type", "vocab_size")}
    sizes |= {"head_dim": 16, "rms_norm_eps": 1e-5, "sliding_window": window or 9}
    sizes |= {
        "layer_types": ["sliding_attention" if window else "full_attention", "full_attention"]
    }
    sizes |= {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
    own = {"block_size": BLOCK, "mask_token_id": MASK, "target_layer_ids": list(layers)}
    config = AutoConfig.for_model("muse_glimmer_assistant", **deepcopy(sizes | own))
    module = randomise(AutoModel.from_config(config, attn_implementation="eager"))
    module.save_pretrained(folder)
    kept, output = np.arange(0, VOCAB, 2), torch.randn(VOCAB // 2, 72) / 4
    if layout != "transformers":
        names = {"encoder.fc.": "fc.", "encoder.output_norm_enc.": "hidden_norm."}
        tensors = renamed(module.state_dict(), names)
        layer = sizes | {
            "model_type": "qwen3",
            "vocab_size": VOCAB,
            "use_sliding_window": bool(window),
        }
        stored = layer | {"architectures": ["DFlashDraftModel"], "dflash_config": own}
        if layout == "speculators":
            stored = own | {"speculators_model_type": "dflash", "transformer_layer_config": layer}
            stored |= {
                "aux_hidden_state_layer_ids": [at + 1 for at in stored.pop("target_layer_ids")]
            }
            stored |= {"draft_vocab_size": len(kept)}
            tensors |= {
                "lm_head.weight": output,
                "d2t": torch.from_numpy(kept - np.arange(len(kept))),
            }
        save_file(tensors, folder / "model.safetensors")
        write_json(folder / "config.json", stored)

    def logits(target, tokens, path):
        states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        block = torch.tensor([[tokens[-1], *[MASK] * (BLOCK - 1)]])
        masks, keys = None, torch.arange(len(tokens) - 1 + BLOCK)
        if window and layout != "transformers":
            behind = keys[-BLOCK:, None] - keys
            reach = window + (layout == "speculators") * torch.arange(1, BLOCK + 1)[:, None]
            causal = torch.where((behind >= 0) & (behind < reach), 0, -torch.inf)[None, None]
            masks = {"full_attention": None, "sliding_attention": causal}
        result = module(
            noise_embeds=target.get_input_embeddings().weight[block],
            context_hidden_states=torch.cat([states[layer + 1] for layer in layers], -1),
            attention_mask=masks,
            cache=fresh_cache(config, len(tokens) - 1),
        )
        state = result.last_hidden_state[0, 1 + len(path)]
        if layout != "speculators":
            return target.lm_head(state)
        return torch.full((VOCAB,), -1e9).index_copy(0, torch.from_numpy(kept), output @ state)

    return logits


def fresh_cache(config, context):
    cache = DFlashCache(config=config)
    cache.set_previous_accepted_tokens(context)
    return cache
