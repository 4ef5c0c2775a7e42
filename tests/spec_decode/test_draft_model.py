import numpy as np
import pytest
from support.probe import Probe
from support.tiny import VOCAB, load, write_model

from draftline import LLM
from draftline.backends.model import SequenceInput
from draftline.backends.native.model import NativeModel
from draftline.spec_decode.drafters.draft_model import ModelDrafter


@pytest.mark.parametrize("verifier", ["coupled", "rejection"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_model_that_drafts_for_itself_is_always_right(target, verifier, temperature):
    llm = LLM(target, draft=target, draft_weights="stored", draft_tokens=4, verifier=verifier)
    options = {"temperature": temperature, "top_k": 9, "frequency_penalty": 1, "max_tokens": 101}
    stats = llm.generate("abc" * 50, **options).stats
    assert (stats.acceptance, stats.tokens_per_pass) == (1, 5)


def test_its_cache_follows_the_accepted_branch(draft):
    model, tokens = load(draft), [1, 2, 3]
    session = Probe(ModelDrafter("", None, model), tokens)
    for committed in ([7, 9, 4], [5], [5, 6], [7, 8, 1, 1]):
        for paths in ([()], [(5,), (7,)], [(5, 6), (7, 9), (7, 8, 1)]):
            for path, logits in zip(paths, session.logits(paths), strict=True):
                text = [*tokens, *path]
                (cold,) = model.forward(
                    [SequenceInput.chain(model.new_cache(), text, [len(text) - 1])]
                )
                np.testing.assert_array_equal(logits, cold.logits[0])
        session.observe(committed)
        tokens += committed


@pytest.mark.parametrize("context", [2, 8, 64])
@pytest.mark.parametrize("prompt", [3, 200])
def test_a_draft_with_a_short_context(target, plain, tmp_path, context, prompt, caplog):
    llm = LLM(target, draft=write_model(tmp_path, max_position_embeddings=context), draft_tokens=5)
    result = llm.generate(range(prompt), max_tokens=150)
    assert result == plain.generate(range(prompt), max_tokens=150)
    assert result.stats.drafted_tokens > 100
    assert "failed" not in caplog.text


@pytest.mark.parametrize("padded", ["target", "draft"])
@pytest.mark.parametrize("verifier", ["coupled", "rejection"])
def test_embeddings_padded_differently(target, tmp_path, padded, verifier, caplog):
    models = {
        "target": target,
        "draft": target,
        padded: write_model(tmp_path, vocab_size=VOCAB + 128),
    }
    llm = LLM(models["target"], draft=models["draft"], draft_tokens=3, verifier=verifier)
    result = llm.generate("abc", max_tokens=80)
    assert result == llm.generate("abc", max_tokens=80, speculate=False)
    assert result.stats.accepted_tokens
    assert len(llm.generate("abc", max_tokens=80, temperature=1).token_ids) == 80
    assert "failed" not in caplog.text


@pytest.mark.parametrize("length", [320, 896])
def test_both_models_reuse_a_prefix(target, draft, plain, monkeypatch, length):
    llm, prefix, counts = LLM(target, draft=draft, draft_tokens=2), "x" * length, []
    llm.generate(prefix + "a", max_tokens=9)
    forward = NativeModel.forward

    def counted(self, batch, *more):
        counts.append(len(batch[0].tokens))
        return forward(self, batch, *more)

    monkeypatch.setattr(NativeModel, "forward", counted)
    result = llm.generate(prefix + "bc", max_tokens=9)
    assert max(counts) <= 3
    assert result.stats.cached_tokens == length
    assert result == plain.generate(prefix + "bc", max_tokens=9)
