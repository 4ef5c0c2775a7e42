"""The text of models that take images too, and have no class for text alone."""

import json

import pytest
import torch
from support.reference import NO_SPECIAL_TOKENS, greedy, randomise
from support.tiny import CONFIG, TEMPLATE, edit_json, write_json, write_tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText

from draftline import LLM
from draftline.backends.model import SequenceInput
from draftline.checkpoint.registry import open_checkpoint

PROMPT = list(range(60, 90))
VISION = {"model_type": "pixtral", "hidden_size": 8, "intermediate_size": 8, "head_dim": 8}
VISION |= {"num_attention_heads": 1, "num_hidden_layers": 1, "image_size": 32, "patch_size": 16}


def save(folder, model_type="mistral3", text_type="mistral", tied=False, **saving):
    torch.manual_seed(0)
    text = CONFIG | NO_SPECIAL_TOKENS | {"model_type": text_type, "head_dim": 16}
    config = AutoConfig.for_model(
        model_type, text_config=text, vision_config=dict(VISION), tie_word_embeddings=tied
    )
    model = randomise(AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder, **saving)
    write_tokenizer(folder)
    return model


@torch.no_grad()
def error_of(llm, model):
    target = llm._runtime.engine.target
    (output,) = target.forward([SequenceInput.chain(target.new_cache(), PROMPT, range(30))])
    return abs(output.logits - model(torch.tensor([PROMPT])).logits[0].numpy()).max()


@pytest.mark.parametrize(
    ("saved", "asked", "backend"),
    [
        ({}, "auto", "native"),
        ({"tied": True}, "auto", "native"),
        ({"save_original_format": False}, "auto", "native"),
        ({"text_type": "qwen3"}, "auto", "native"),
        ({}, "torch", "torch"),
        ({"text_type": "ministral3"}, "auto", "native"),
        ({"text_type": "olmo2"}, "auto", "torch"),
        ({"model_type": "llava", "text_type": "llama"}, "auto", "torch"),
    ],
    ids=str,
)
def test_logits_and_drafts(tmp_path, saved, asked, backend):
    model = save(tmp_path, **saved)
    llm = LLM(tmp_path, backend=asked, draft="exit:1", tree_nodes=4)
    assert llm.describe()["backend"] == backend
    assert error_of(llm, model) < (0.03 if backend == "native" else 1e-4)
    assert llm.generate(PROMPT, max_tokens=10).token_ids == greedy(model, PROMPT, 10)


def test_mistral3_as_it_is_published(tmp_path):
    """Its config is silent on tying, which is the default, but its two tables differ."""
    model = save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["tie_word_embeddings"]
    write_json(tmp_path / "config.json", config)
    for backend in ("native", "torch"):
        assert error_of(LLM(tmp_path, backend=backend), model) < 0.03
    write_json(tmp_path / "tokenizer_config.json", {})
    write_json(tmp_path / "chat_template.json", {"chat_template": TEMPLATE})
    assert LLM(tmp_path).has_chat_template
    edit_json(tmp_path / "config.json", text_config=config["text_config"] | {"eos_token_id": 7})
    assert open_checkpoint(tmp_path).eos_token_ids == {7}
