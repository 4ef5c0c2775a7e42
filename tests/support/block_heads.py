"""DFlash, DSpark and DFlash 2 heads as the speculators package makes, saves and runs them."""

from copy import deepcopy
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from transformers import Qwen3Config

from support.reference import randomise
from support.shipped_heads import BLOCK, MASK
from support.tiny import CONFIG, VOCAB

LAYERS = [1, 2]
_OWN = {
    "dflash": {},
    "dspark": {"markov_rank": 20},
    "dflash2": {"selector_rank": 20, "selector_top_k": 6, "conv_group_size": 8},
}


def build(kind, layer=None, **options):
    from speculators import SpeculatorModel, SpeculatorModelConfig

    sizes = {key: value for key, value in CONFIG.items() if key != "model_type"}
    sizes |= {"head_dim": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
    own = Qwen3Config(**deepcopy(sizes | (layer or {})), attn_implementation="eager")
    usual = {"draft_vocab_size": VOCAB, "block_size": BLOCK, "mask_token_id": MASK}
    config = SpeculatorModelConfig.registry[kind](
        transformer_layer_config=own,
        aux_hidden_state_layer_ids=LAYERS,
        **usual | _OWN[kind] | options,
    )
    head = SpeculatorModel.registry[kind](config)
    if head.d2t is not None:
        head.d2t.copy_(torch.arange(len(head.d2t)))  # every other token
    return head


def save(head, folder, without=()):
    head.config.save_pretrained(folder)
    left_out = ("verifier_", *without)
    state = head.state_dict().items()
    tensors = {name: tensor.clone() for name, tensor in state if not name.startswith(left_out)}
    save_file(tensors, folder / "model.safetensors")


def write(folder, kind, layer=None, **options):
    head = randomise(build(kind, layer, **options))
    for name, weight in head.named_parameters():
        weight.data += 0.6 * name.endswith("base_kernel")
        weight.data *= 3 if "markov_w" in name or "codebook" in name else 1
    save(head, folder)
    return head


def run(head, target, text, anchors):
    """Returns the logits [anchors, block, vocabulary] that its training would score, and for DSpark
    its confidences, or else its final states."""
    with torch.no_grad():
        states = target(text, output_hidden_states=True, use_cache=False).hidden_states
    mask = torch.zeros_like(text).index_fill(1, torch.tensor(anchors), 1)
    features = torch.cat([states[layer] for layer in LAYERS], -1)
    inputs = features, text, mask, states[-1], torch.zeros_like(text)
    if hasattr(head, "markov_head"):
        with patch(
            "speculators.models.dspark.core.compute_metrics", lambda *given, **_: (given, 0)
        ):
            logits, _, more = head(*inputs, max_anchors=len(anchors))[1][:3]
    else:
        more, logits = head._backbone_forward(*inputs, max_anchors=len(anchors))[:2]
    shape = len(anchors), head.block_size, -1
    return logits.view(shape), None if more is None else more.view(shape)


def reference_for(head):
    """For `check_logits`: the logits after a path, or DFlash 2's log-probabilities."""

    def logits(target, tokens, path):
        text = torch.tensor([[*tokens, *path, *[0] * (BLOCK + 1)]])
        slot = len(path) + (not head.config.sample_from_anchor)
        rows, more = run(head, target, text, [len(tokens) - 1])
        row, ids = rows[0, slot], torch.arange(rows.shape[-1])
        if hasattr(head, "candidate_selector"):
            before = torch.tensor([*tokens, *path][-1])
            ids, scores = head.candidate_selector.select(row, more[0, slot], before)
            row = scores.log_softmax(-1)
        elif head.d2t is not None:
            ids = ids + head.d2t
        return torch.full((VOCAB,), -1e9).index_copy(0, ids, row)

    return logits
