"""DSpark and DFlash 2 against the speculators package, on both back ends."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import block_heads, reference
from support.head_checks import check_logits, load, toy_texts
from support.shipped_heads import BLOCK
from support.tiny import VOCAB, edit_json, write_json

from draftline import LLM, ModelError
from draftline.sampling.sampler import Sampler

TARGET = {"num_hidden_layers": 3}
WINDOW = {"use_sliding_window": True, "sliding_window": 12}
WINDOW |= {"layer_types": ["sliding_attention", "full_attention"]}
QWEN3_6_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
QWEN3_6_ROPE |= {"mrope_section": [1, 1, 0], "mrope_interleaved": True}
HEADS = {
    "dspark": ("dspark", {}),
    "dspark-gated": ("dspark", {"markov_head_type": "gated", "sample_from_anchor": False}),
    "dspark-rnn": ("dspark", {"markov_head_type": "rnn", "confidence_head_with_markov": False}),
    "dspark-subset": ("dspark", {"draft_vocab_size": VOCAB // 2, "enable_confidence_head": False}),
    "dspark-window": ("dspark", {"layer": WINDOW}),
    "dflash2": ("dflash2", {}),
    "dflash2-window": ("dflash2", {"layer": WINDOW, "conv_kernel_size": 3}),
    "dflash-for-qwen3.6": ("dflash", {"layer": {"rope_parameters": QWEN3_6_ROPE}}),
}


@pytest.fixture
def module(tmp_path):
    return reference.save(tmp_path / "target", TARGET)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("case", HEADS)
def test_logits_at_every_position(case, backend, module, tmp_path):
    kind, options = HEADS[case]
    head = block_heads.write(tmp_path / "head", kind, **options)
    llm = load(tmp_path / "target", tmp_path / "head", backend)
    check_logits(llm, module, block_heads.reference_for(head), length=40)
    assert llm._runtime.engine.drafters[0].depth == BLOCK - (not head.config.sample_from_anchor)


@pytest.mark.parametrize("kind", ["dspark", "dflash2"])
def test_the_layout_of_their_authors(kind, module, tmp_path):
    """Options lie beside the layers' own. This one also rotates neighbours, as LFM2.5's do."""
    head = block_heads.write(folder := tmp_path / "head", kind)
    saved = json.loads((folder / "config.json").read_text())
    names = ("block_size", "mask_token_id", "markov_rank", "selector_rank", "selector_top_k")
    own = {name: saved[name] for name in (*names, "conv_group_size") if name in saved}
    own["target_layer_ids"] = [layer - 1 for layer in block_heads.LAYERS]
    config = saved["transformer_layer_config"] | {"rope_is_neox_style": False}
    if kind == "dspark":
        config |= own | {"architectures": ["Qwen3DSparkModel"]}
    else:
        config |= {"architectures": ["DFlash2DraftModel"], "dflash_config": own}
    write_json(folder / "config.json", config)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if ".q_" in name or ".k_" in name:
            tensors[name] = tensor.unflatten(0, (-1, 2, 8)).transpose(1, 2).flatten(0, 2)
    save_file(tensors, folder / "model.safetensors")
    check_logits(load(tmp_path / "target", folder), module, block_heads.reference_for(head), 40)


@pytest.mark.parametrize("case", ["dspark", "dspark-gated", "dspark-rnn"])
def test_the_planner_is_given_dsparks_confidence(case, module, tmp_path, monkeypatch):
    head, seen = block_heads.write(tmp_path / "head", "dspark", **HEADS[case][1]), {}

    def propose(self, tree, source, nodes, rows, trust):
        seen.setdefault(tree.path(nodes[0]), trust)
        return original(self, tree, source, nodes, rows, trust)

    original = Sampler.propose
    monkeypatch.setattr(Sampler, "propose", propose)
    llm, prompt = load(tmp_path / "target", tmp_path / "head", draft_tokens=3), [*range(20, 40)]
    first = llm.generate(prompt, max_tokens=5).token_ids[0]
    path = max([*seen][:3], key=len)
    text = torch.tensor([[*prompt, first, *path, *[0] * (BLOCK + 1)]])
    wanted = block_heads.run(head, module, text, [len(prompt)])[1].sigmoid().flatten().tolist()
    found = [seen[path[:depth]] for depth in range(3)]
    np.testing.assert_allclose(found, wanted[not head.config.sample_from_anchor :][:3], atol=0.01)


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("dspark", {"markov_head_type": "lstm"}, "markov_head_type.*vanilla, gated or rnn"),
        ("dspark", {"markov_rank": 21}, "markov_w1.* has shape|proj.* has shape"),
        ("dflash2", {"conv_group_size": 7}, "conv_group_size.*divisor"),
        ("dflash2", {"attention_value_scale": 0.5}, "attention_value_scale"),
    ],
)
def test_what_is_not_read_is_named(kind, change, cause, module, tmp_path):
    block_heads.write(tmp_path / "head", kind)
    edit_json(tmp_path / "head/config.json", **change)
    with pytest.raises(ModelError, match=cause):
        LLM(tmp_path / "target", draft=tmp_path / "head")


@pytest.mark.simulation
def test_dsparks_acceptance_is_what_it_was_in_training(module, tmp_path):
    depth, head = 3, block_heads.build("dspark", {"num_hidden_layers": 1}, block_size=3)
    optimiser = torch.optim.Adam(module.parameters(), 4e-3)
    for step in range(80):
        texts = toy_texts(12, 24, step)
        module(texts, labels=texts).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    module.save_pretrained(tmp_path / "target")
    head.embed_tokens.weight.data, head.lm_head.weight.data = (
        table.weight.data.clone() for table in (module.model.embed_tokens, module.lm_head)
    )

    def drafts_and_truth(text):
        """For each token that has a whole block after it."""
        anchors = [*range(1, text.shape[1] - depth - 1)]
        logits = block_heads.run(head, module, text, anchors)[0]
        return logits, text[0, 2:-1].unfold(0, depth, 1)

    optimiser = torch.optim.Adam([part for part in head.parameters() if part.requires_grad], 4e-3)
    for step in range(150):
        logits, truth = drafts_and_truth(toy_texts(1, 96, step))
        torch.nn.functional.cross_entropy(logits.mT, truth).backward()
        optimiser.step()
        optimiser.zero_grad()
    block_heads.save(head, tmp_path / "head", without=("embed_tokens", "lm_head"))

    llm = load(tmp_path / "target", tmp_path / "head", draft_tokens=depth)
    in_training = here = drafted = 0
    for prompt in toy_texts(16, 6, 999).tolist():
        result = llm.generate(prompt, max_tokens=20)
        text = torch.tensor([prompt + result.token_ids + [0] * (depth + 1)])
        logits, truth = drafts_and_truth(text)
        runs = (logits.argmax(-1) == truth).cumprod(-1).sum(-1).tolist()
        anchor, last = len(prompt), len(prompt) + len(result.token_ids) - 1
        while anchor < last:
            in_training += (run := min(runs[anchor - 1], last - anchor - 1))
            anchor += run + 1
        here, drafted = here + result.stats.accepted_tokens, drafted + result.stats.drafted_tokens
    assert here == in_training > 0.5 * drafted
