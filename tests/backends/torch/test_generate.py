"""In fp32, every drafter gives what transformers' own greedy `generate` does."""

import pytest
import torch
from support.drafters import Oracle
from support.families import QWEN3_5
from support.reference import greedy, on_torch, save
from support.simulation import with_free_drafts
from transformers import AutoModelForCausalLM, AutoTokenizer

from draftline import LLM, ModelError

PROMPT = [*range(60, 70), *range(60, 66)]
COUNT = 40
TREES = {
    "gpt_neox": {"rotary_pct": 0.5},
    "gemma3_text": {"head_dim": 16, "sliding_window": 8, "sliding_window_pattern": 2},
    "mixtral": {"sliding_window": 8, "num_local_experts": 3},
    "phi3": {"sliding_window": 8},
    "llama4_text": {"attention_chunk_size": 8, "head_dim": 12, "intermediate_size_mlp": 32}
    | {"num_local_experts": 2, "no_rope_layers": [1, 0], "attn_temperature_tuning": False},
}
CHAINS = {
    "bloom": {},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
}
RECURRENT = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": QWEN3_5,
    "mamba": {},
}
NO_ROLLBACK = {"rwkv": {}}


def write(folder, kind, blur=0.0):
    return save(
        folder, {"model_type": kind} | (TREES | CHAINS | RECURRENT | NO_ROLLBACK)[kind], blur
    )


@pytest.mark.parametrize("kind", TREES | CHAINS | RECURRENT)
def test_tiny_models_past_their_windows(kind, tmp_path, caplog):
    # The penalty keeps a random model from settling on one token.
    options = {"repetition_penalty": 1.5}
    expected = greedy(write(tmp_path / "target", kind), PROMPT, COUNT, **options)
    write(tmp_path / "draft", kind, blur=0.005)
    drafts = [None, "lookup", tmp_path / "draft", Oracle(expected, wrong=2)]
    for draft, policy in [
        *((draft, {"draft_tokens": 4}) for draft in drafts),
        (drafts[1:], {"tree_nodes": 9}),
        (drafts[1:], {}),
    ]:
        llm = with_free_drafts(on_torch(tmp_path / "target", draft=draft, **policy))
        result = llm.generate(PROMPT, max_tokens=COUNT, **options)
        assert result.token_ids == expected
        assert result.stats.accepted_tokens or draft in (None, "lookup")
    assert llm._runtime.engine.target.info.supports_trees == (kind in TREES)
    assert "failed" not in caplog.text


def test_a_model_that_cannot_take_a_tree_is_given_chains(tmp_path, draft, monkeypatch):
    write(tmp_path, "bloom")
    llm, passes = on_torch(tmp_path, draft=[draft, "lookup"], tree_nodes=6), []
    module = llm._runtime.engine.target.network.module
    module.register_forward_hook(lambda *_: passes.append(1))
    stats = llm.generate(PROMPT, max_tokens=COUNT).stats
    assert stats.drafted_tokens > COUNT
    assert len(passes) == 1 + stats.target_passes


@pytest.mark.parametrize("kind", RECURRENT)
def test_a_recurrent_state_is_rolled_back_and_not_computed_again(kind, tmp_path):
    options, counts = {"repetition_penalty": 1.5}, []
    model = write(tmp_path, kind)
    expected = greedy(model, PROMPT * 2, COUNT, **options)
    llm = on_torch(tmp_path, draft=Oracle(expected, wrong=2), draft_tokens=4)
    llm._runtime.engine.target.network.module.register_forward_pre_hook(
        lambda _, __, named: counts.append(named["input_ids"].shape[1]), with_kwargs=True
    )
    assert llm.generate(PROMPT * 2, max_tokens=COUNT, **options).token_ids == expected
    assert max(counts[2:]) == 5
    longer = [*PROMPT * 2, *expected, 1, 2, 3]
    result = llm.generate(longer, max_tokens=8, speculate=False, **options)
    assert result.token_ids == greedy(model, longer, 8, **options)
    assert result.stats.cached_tokens == len(longer) - 4


@pytest.mark.parametrize("kind", NO_ROLLBACK)
def test_a_state_that_cannot_be_rewound(kind, tmp_path, target, caplog):
    model, options = write(tmp_path, kind), {"repetition_penalty": 1.5}
    with pytest.raises(ModelError, match=r"cannot be rewound.*cannot take a draft"):
        LLM(tmp_path, draft="lookup")
    with pytest.raises(ModelError, match=r"cannot be rewound.*cannot draft"):
        LLM(target, draft=tmp_path)
    llm, counts = LLM(tmp_path), []
    assert "decodes plainly" in caplog.text
    llm._runtime.engine.target.network.module.register_forward_pre_hook(
        lambda _, __, named: counts.append(named["input_ids"].shape[1]), with_kwargs=True
    )
    for prompt in (PROMPT, PROMPT[:9], [*PROMPT, 1, 2]):
        result = llm.generate(prompt, max_tokens=12, prediction=PROMPT, **options)
        assert result.token_ids == greedy(model, prompt, 12, **options)
        assert counts[-12:] == [len(prompt)] + [1] * 11


@pytest.mark.parametrize(
    ("target", "draft"),
    [
        ("openai-community/gpt2", "distilbert/distilgpt2"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"),
    ],
)
@pytest.mark.simulation
def test_real_weights(target, draft):
    text = "The old lighthouse keeper climbed the stairs, and the old lighthouse"
    prompt = AutoTokenizer.from_pretrained(target).encode(text)
    expected = greedy(AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32), prompt, 24)
    llm = on_torch(target, dtype="float32", draft=[draft, "lookup"], tree_nodes=4)
    result = llm.generate(text, max_tokens=24)
    assert result.token_ids == expected
    assert result.stats.tokens_per_pass > 1.3
