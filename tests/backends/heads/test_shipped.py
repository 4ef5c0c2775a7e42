"""MTP, the assistant and DFlash against transformers' modules, on both back ends."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import reference, shipped_heads
from support.families import CASES, EXPERTS
from support.gguf_files import convert
from support.head_checks import check_logits, load, toy_texts
from support.shipped_heads import BLOCK, QWEN_NAMES, assistant, dflash, qwen_mtp, renamed
from support.tiny import VOCAB, edit_json, write_family

from draftline import LLM, ModelError
from draftline.backends.torch.network import Network
from draftline.spec_decode import siblings

BACKENDS = pytest.mark.parametrize("backend", ["native", "torch"])
CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 6, "centroid_intermediate_top_k": 2}
QWEN3_NEXT = {key: value for key, value in CASES["qwen3.5-moe"].items() if key != "rope_parameters"}
QWEN3_NEXT |= {"model_type": "qwen3_next"}
GLM = {"model_type": "glm4_moe", "head_dim": 16, "n_routed_experts": 4, "num_experts_per_tok": 2}
GLM |= {"moe_intermediate_size": EXPERTS["moe_intermediate_size"], "num_nextn_predict_layers": 1}
GLM |= {"num_hidden_layers": 46, "hidden_size": 24, "first_k_dense_replace": 45}


@BACKENDS
@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe"])
def test_mtp(family, backend, tmp_path):
    module = reference.save(tmp_path, CASES[family])
    expected = qwen_mtp(tmp_path, CASES[family])
    check_logits(load(tmp_path, "mtp", backend), module, expected)


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe"])
def test_mtp_from_gguf(family, tmp_path):
    module = reference.save(tmp_path / "model", CASES[family])
    expected = qwen_mtp(tmp_path / "model", CASES[family])
    check_logits(load(convert(tmp_path / "model"), "mtp"), module, expected)


def test_mtp_of_qwen3_next(tmp_path):
    module = reference.save(tmp_path, QWEN3_NEXT)
    expected = qwen_mtp(tmp_path, QWEN3_NEXT)
    check_logits(load(tmp_path, "mtp", "torch"), module, expected)


def test_mtp_of_glm(tmp_path):
    """transformers knows the head by its place in the real model, after 46 layers."""
    module, layer = reference.save(tmp_path, GLM), shipped_heads.mtp_layer(GLM)
    layer.post_norm.weight.data *= 2
    names = {"mtp_block.": "", "post_norm.": "shared_head.norm."}
    tensors = renamed(layer.state_dict(), names)
    fused, down = (tensors.pop(f"mlp.experts.{name}_proj") for name in ("gate_up", "down"))
    for index, parts in enumerate(zip(*fused.chunk(2, 1), down, strict=True)):
        for name, part in zip(("gate", "up", "down"), parts, strict=True):
            tensors[f"mlp.experts.{index}.{name}_proj.weight"] = part
    shipped_heads.add_tensors(tmp_path, renamed(tensors, {"": "model.layers.46."}))
    check_logits(load(tmp_path, "mtp", "torch"), module, shipped_heads.mtp_logits(layer), length=8)


@BACKENDS
@pytest.mark.parametrize(
    ("family", "own"), [("gemma4", {}), ("gemma4-small", CLUSTERS), ("gemma4-unified", {})]
)
def test_assistant(family, own, backend, tmp_path):
    module = reference.save(tmp_path / "target", CASES[family])
    expected = assistant(tmp_path / "head", CASES[family], **own)
    check_logits(load(tmp_path / "target", tmp_path / "head", backend), module, expected)


@BACKENDS
@pytest.mark.parametrize("window", [None, 12])
@pytest.mark.parametrize("layout", ["authors", "speculators", "transformers"])
def test_dflash(layout, window, backend, tmp_path):
    module = reference.save(tmp_path / "target", {"num_hidden_layers": 3})
    expected = dflash(tmp_path / "head", layout, window)
    llm = load(tmp_path / "target", tmp_path / "head", backend)
    check_logits(llm, module, expected, length=530 if backend == "torch" and window else 104)
    assert llm._runtime.engine.drafters[0].depth == BLOCK - 1


@pytest.mark.simulation
def test_acceptance_is_what_it_was_in_training(tmp_path):
    changes = CASES["qwen3.5"] | {"num_hidden_layers": 2, "full_attention_interval": 2}
    module, layer = reference.save(tmp_path, changes), shipped_heads.mtp_layer(changes)

    def both_logits(texts):
        states = module.model(texts[:, :-1], use_cache=False).last_hidden_state
        further = shipped_heads.run_mtp(layer, module, texts[:, 1:-1], states[:, :-1])
        return module.lm_head(states), module.lm_head(further)

    optimiser = torch.optim.Adam([*module.parameters(), *layer.parameters()], 4e-3)
    for step in range(60):
        texts = toy_texts(12, 24, step)
        for ahead, logits in enumerate(both_logits(texts), 1):
            torch.nn.functional.cross_entropy(logits.mT, texts[:, ahead:]).backward(
                retain_graph=True
            )
        optimiser.step()
        optimiser.zero_grad()
    module.save_pretrained(tmp_path)
    shipped_heads.add_tensors(tmp_path, renamed(layer.state_dict(), QWEN_NAMES))

    llm, counts = load(tmp_path, "mtp", draft_tokens=1), np.zeros((2, 2), int)
    for prompt in toy_texts(24, 6, 999).tolist():
        result = llm.generate(prompt, max_tokens=18)
        text = torch.tensor([prompt + result.token_ids])
        with torch.no_grad():
            is_right = [False, False, *(both_logits(text)[1].argmax(-1) == text[:, 2:])[0].tolist()]
        at = len(prompt) + 1  # the next token to draft
        while at < len(is_right) - 1:
            counts[0] += is_right[at], 1
            at += 1 + is_right[at]
        counts[1] += result.stats.accepted_tokens, result.stats.drafted_tokens
    assert counts[0].tolist() == counts[1].tolist() and counts[0, 0] > 0.6 * counts[0, 1]


def names_of(llm):
    return [drafter.name for drafter in llm._runtime.engine.drafters]


def test_auto_takes_an_mtp_head_if_there_is_one(tmp_path):
    folder = write_family(tmp_path / "model", CASES["qwen3.5"] | {"mtp_num_hidden_layers": 1})
    assert names_of(LLM(folder)) == ["lookup", "learned"]
    with pytest.raises(ModelError, match="hold no MTP head"):
        LLM(folder, draft="mtp")
    qwen_mtp(folder, CASES["qwen3.5"])
    assert names_of(LLM(folder)) == ["mtp", "lookup", "learned"]
    assert names_of(LLM(folder, prefix_cache=tmp_path / "prefixes"))[0] == "mtp"


def test_auto_goes_on_without_a_damaged_head(tmp_path, caplog):
    qwen_mtp(write_family(tmp_path, CASES["qwen3.5"]), CASES["qwen3.5"])
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["mtp.norm.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    assert names_of(LLM(tmp_path)) == ["lookup", "learned"]
    assert "mtp.norm.weight is missing" in caplog.text


def test_auto_goes_on_without_a_head_that_does_not_fit(tmp_path, caplog, monkeypatch):
    def load(self, tensor):
        raise torch.OutOfMemoryError

    reference.save(tmp_path, CASES["qwen3.5"])
    qwen_mtp(tmp_path, CASES["qwen3.5"])
    monkeypatch.setattr(Network, "load", load)
    assert names_of(LLM(tmp_path, backend="torch")) == ["lookup", "learned"]
    assert "does not fit in memory" in caplog.text


def test_auto_finds_the_assistant(tmp_path, monkeypatch):
    """A folder stands where its Hub id leads."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(siblings._GEMMA4_SIZES, 72, "tiny")
    assistant(tmp_path / "google/gemma-4-tiny-it-assistant", CASES["gemma4"])
    folder = write_family(tmp_path / "model", CASES["gemma4"])
    assert names_of(LLM(folder))[0] == "google/gemma-4-tiny-it-assistant"


@pytest.mark.parametrize(
    ("write", "changes", "message"),
    [
        (partial(assistant, changes=CASES["gemma4"]), {}, "it is for Gemma 4"),
        (partial(assistant, changes=CASES["gemma4"]), CASES["gemma4-small"], "attention heads"),
        (
            partial(assistant, changes=CASES["gemma4"]),
            CASES["gemma4"] | {"hidden_size": 48},
            "size of 72",
        ),
        (partial(dflash, layers=(0, 4)), {}, "reads layers 1, 5 and the target has 2"),
        (dflash, {"vocab_size": 300}, "vocabulary of 258"),
    ],
)
def test_a_head_for_another_target(write, changes, message, tmp_path):
    write(tmp_path / "head")
    with pytest.raises(ModelError, match=message):
        LLM(write_family(tmp_path / "target", changes), draft=tmp_path / "head")


@pytest.mark.parametrize(
    "change", [{"mask_token_id": VOCAB}, {"block_size": 1}, {"block_size": 10**6}]
)
def test_a_block_that_cannot_be(change, target, tmp_path):
    dflash(tmp_path, "speculators")
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(ModelError, match=next(iter(change))):
        LLM(target, draft=tmp_path)


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4"])
def test_advise_replays_a_shipped_head(family, command, tmp_path):
    folder, draft = write_family(tmp_path / "model", CASES[family]), tmp_path / "head"
    if family == "gemma4":
        assistant(draft, CASES[family])
    else:
        qwen_mtp(folder, CASES[family])
    flags = ["--limit", 2, "--max-tokens", 8, "--search-minutes", 0.001, "--json"]
    status, output, _ = command(
        "advise", "-m", folder, *flags, *["--candidate", draft] * draft.exists()
    )
    tried = {row["drafts"][0]: row for row in json.loads(output)["candidates"]}
    assert status == 0 and tried[str(draft) if draft.exists() else "mtp"]["tokens_per_pass"]
