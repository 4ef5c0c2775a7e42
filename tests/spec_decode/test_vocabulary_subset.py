"""A drafter with a large vocabulary scores its frequent tokens and the request's."""

import numpy as np
import pytest
from support import reference, shipped_heads
from support.families import CASES
from support.probe import Probe
from support.tiny import write_model

from draftline import LLM
from draftline.backends.model import BAND, MASKED_LOGIT, SequenceInput
from draftline.sampling.logits import to_host
from draftline.spec_decode.drafters.vocabulary_subset import VocabularySubset

SIZE, RARE = 70_001, 50_000
LARGE = {"vocab_size": SIZE, "hidden_size": 24}


def scored(logits):
    return np.flatnonzero(to_host(logits) > MASKED_LOGIT).tolist()


def band_of(token):
    return range(token - token % BAND, min(token - token % BAND + BAND, SIZE))


@pytest.mark.parametrize(
    ("draft", "backend"), [("model", "native"), ("mtp", "native"), ("mtp", "torch")]
)
def test_the_subset_has_the_logits_of_the_whole(draft, backend, tmp_path):
    reference.save(tmp_path, CASES["qwen3.5"] | LARGE)
    shipped_heads.qwen_mtp(tmp_path, CASES["qwen3.5"] | LARGE)
    llm = LLM(tmp_path, draft=draft if draft == "mtp" else tmp_path, backend=backend)
    (drafter,), states = llm._runtime.engine.drafters, np.ones((4, 24), np.float32)

    def two_steps():
        session = Probe(drafter, (1, RARE, 2), vocab_size=SIZE, hidden_states=lambda layer: states)
        (first,) = session.logits([()])
        session.observe([SIZE - 1])
        return first, *session.logits([()])

    first, second = two_steps()
    assert scored(first) == [*range(band_of(SIZE // 4).stop), *band_of(RARE)]
    assert scored(second) == [*scored(first), *band_of(SIZE - 1)]
    drafter.frequent_bands = None
    for part, whole in zip((first, second), two_steps(), strict=True):
        assert len(scored(whole)) == SIZE
        np.testing.assert_allclose(part[scored(part)], whole[scored(part)], atol=1e-5)


def test_sequences_in_one_pass_keep_their_own_subsets(tmp_path):
    model = LLM(write_model(tmp_path, **LARGE), draft=None)._runtime.engine.target
    subsets = [np.array([3], np.int32), None, np.array([9, 0], np.int32)]
    batch = [SequenceInput(model.new_cache(), [1], [-1], [0], bands=bands) for bands in subsets]
    expected = [[*band_of(3 * BAND)], [*range(SIZE)], [*band_of(0), *band_of(9 * BAND)]]
    assert [scored(output.logits[0]) for output in model.forward(batch)] == expected


def test_the_target_still_gives_any_token(tmp_path):
    llm = LLM(write_model(tmp_path, **LARGE), draft=tmp_path, draft_tokens=2, draft_weights="f32")
    result = llm.generate([1, 2, 3], max_tokens=12)
    assert result == llm.generate([1, 2, 3], max_tokens=12, speculate=False)
    assert max(result.token_ids) > 32_768 and result.stats.accepted_tokens


def test_text_that_keeps_leaving_the_subset_gets_the_whole_vocabulary():
    subset = VocabularySubset(frozenset({0}), 10**6, [BAND] * 500)
    assert sorted(subset.bands) == [0, 1]
    subset.observe(range(0, 1000 * BAND, BAND))
    assert subset.bands is None
    subset.observe([0] * 200)
    assert sorted(subset.bands) == [0, *range(744, 1000)]
