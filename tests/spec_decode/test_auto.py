"""What `draft="auto"` chooses."""

import logging
from types import SimpleNamespace

import pytest
from support.tiny import edit_json, write_model, write_tokenizer

from draftline import LLM
from draftline.checkpoint.config import Config
from draftline.checkpoint.registry import open_checkpoint
from draftline.spec_decode import siblings
from draftline.spec_decode.siblings import UNIVERSAL_DRAFT, draft_models_for, sibling_of

CHEAP = ["lookup", "learned"]
QWEN, R1_USER = {279: "Ġthe"}, "<\uff5cUser\uff5c>"


def checkpoint(model_type, hidden_size, layers, tokens, wrapper=None):
    values = {"model_type": model_type, "hidden_size": hidden_size, "num_hidden_layers": layers}
    values = {"model_type": wrapper, "text_config": values} if wrapper else values
    return SimpleNamespace(config=Config("", values), tokenizer=SimpleNamespace(token=tokens.get))


def test_siblings_are_known_by_shape_and_tokenizer(folder, smollm):
    edit_json(folder / "config.json", hidden_size=2048, num_hidden_layers=24)
    fine_tune, small = open_checkpoint(folder), open_checkpoint(smollm)
    assert sibling_of(fine_tune.config, small.tokenizer) == smollm
    assert sibling_of(fine_tune.config, fine_tune.tokenizer) is None
    assert sibling_of(small.config, small.tokenizer) is None


@pytest.mark.parametrize(
    ("target", "sibling"),
    [
        (checkpoint("qwen2", 3584, 28, QWEN), "Qwen2.5-0.5B"),
        (checkpoint("qwen2", 3584, 28, QWEN | {151644: R1_USER}), "R1-Distill-Qwen-1.5B"),
        (checkpoint("qwen2", 1536, 28, QWEN | {151644: R1_USER}), "Qwen2.5-0.5B"),
        (checkpoint("llama", 8192, 80, QWEN | {128011: R1_USER}), "R1-Distill-Llama-8B"),
        (checkpoint("qwen3_moe", 2048, 48, QWEN), "Qwen3-0.6B"),
        (checkpoint("gemma3_text", 1152, 26, {105: "<start_of_turn>"}), "gemma-3-270m"),
        (checkpoint("gemma3_text", 2560, 34, {105: "<start_of_turn>"}, "gemma3"), "gemma-3-270m"),
        (checkpoint("mistral", 5120, 40, {3: "[INST]"}, "mistral3"), "Ministral-3-3B"),
        (checkpoint("ministral3", 5120, 40, {3: "[INST]"}, "mistral3"), "Ministral-3-3B"),
        (checkpoint("ministral3", 4096, 34, {3: "[INST]"}), "Ministral-3-3B"),
        (checkpoint("qwen3_vl_text", 4096, 36, QWEN, "qwen3_vl"), "Qwen3-0.6B"),
        (checkpoint("qwen3_vl_moe_text", 2048, 48, QWEN, "qwen3_vl_moe"), "Qwen3-0.6B"),
        (checkpoint("phi3", 5120, 40, {278: "▁the"}), "Phi-3.5-mini"),
    ],
)
def test_families(target, sibling):
    assert sibling in sibling_of(target.config, target.tokenizer)


@pytest.mark.parametrize(
    ("target", "gigabytes", "drafts"),
    [
        (checkpoint("smollm3", 2048, 36, {}), 6.1, [UNIVERSAL_DRAFT]),
        (checkpoint("phi3", 5120, 40, {279: "Ġthe"}), 28, [UNIVERSAL_DRAFT]),
        (checkpoint("gpt2", 768, 12, {}), 0.5, []),
        (checkpoint("llama", 960, 32, {260: "Ġthe"}), 0.2, [UNIVERSAL_DRAFT]),
        (checkpoint("qwen3", 2560, 36, QWEN), 8, ["Qwen/Qwen3-0.6B", UNIVERSAL_DRAFT]),
        (checkpoint("qwen3", 2560, 36, QWEN), 2.4, [UNIVERSAL_DRAFT]),
    ],
)
def test_the_draft_is_one_that_the_target_can_repay(target, gigabytes, drafts):
    assert draft_models_for(target, SimpleNamespace(pass_bytes=gigabytes * 1e9)) == drafts


def test_it_says_what_it_chose(target, draft, monkeypatch, caplog):
    assert LLM(target).drafters == CHEAP
    assert "drafting with lookup, learned" in caplog.text
    monkeypatch.setattr(siblings, "sibling_of", lambda *_: str(draft))
    assert LLM(target).drafters == [str(draft), *CHEAP]
    assert f"drafting with {draft}" in caplog.text
    assert LLM(target, draft=["lookup", "auto", str(draft)]).drafters == [str(draft), *CHEAP]


@pytest.mark.parametrize("has_universal", [True, False])
def test_it_goes_on_with_what_it_has(target, plain, tmp_path, monkeypatch, caplog, has_universal):
    if has_universal:
        write_tokenizer(write_model(tmp_path / "universal"), reverse=True)
    monkeypatch.setattr(siblings, "_MIN_TARGET_BYTES", 0)
    monkeypatch.setattr(siblings, "UNIVERSAL_DRAFT", universal := str(tmp_path / "universal"))
    monkeypatch.setattr(siblings, "sibling_of", lambda *_: "/gone")
    caplog.clear()
    with caplog.at_level(logging.INFO):
        llm = LLM(target)
    assert llm.drafters == [universal] * has_universal + CHEAP
    (line,) = caplog.messages
    assert line.startswith(
        f"drafting with {', '.join(llm.drafters)} only: there is no folder /gone"
    )
    assert llm.generate("abc", max_tokens=9) == plain.generate("abc", max_tokens=9)
