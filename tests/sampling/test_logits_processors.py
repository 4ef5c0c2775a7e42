import numpy as np
import pytest
import torch
import transformers
from scipy import stats

from draftline.sampling.logits_processors import LogitsProcessors
from draftline.sampling.logprobs import logprob_of
from draftline.sampling.noise import GumbelNoise
from draftline.sampling.params import SamplingParams

ARRAYS = pytest.mark.parametrize("array", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
LOGITS = np.random.default_rng(0).normal(size=50).astype(np.float32) * 2


@ARRAYS
@pytest.mark.parametrize("top_k", [1, 7, 99])
@pytest.mark.parametrize("top_p", [0.01, 0.8, 1.0])
@pytest.mark.parametrize("min_p", [0.0, 0.2])
def test_sampling_rules_match_transformers(top_k, top_p, min_p, array):
    seen = [int(LOGITS.argmax()), int(LOGITS.argmin()), 3]
    options = SamplingParams(
        temperature=0.7, top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=1.3
    )
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    logits, paths = np.stack([LOGITS, LOGITS[::-1]]), [(7, 3), (49 - seen[0], 9)]
    expected = processors(torch.tensor([[*seen, *path] for path in paths]), torch.tensor(logits))
    scores = LogitsProcessors(options, seen).apply(array(logits), paths)
    np.testing.assert_allclose(scores, expected - expected.amax(1, keepdim=True), atol=1e-5)


@ARRAYS
def test_tokens_that_tie_at_the_top_k_cut_count_towards_top_p(array):
    logits = np.log(np.float32([[4, 2, 2, 2, 1]]))
    scores = LogitsProcessors(SamplingParams(temperature=1, top_k=2, top_p=0.5), []).apply(
        array(logits), [()]
    )
    assert (scores[0] > -np.inf).tolist() == [True, True, True, True, False]


@ARRAYS
def test_penalties_count_the_answer_and_the_path_but_not_the_prompt(array):
    options = SamplingParams(frequency_penalty=0.5, presence_penalty=0.25, logit_bias={"3": 2})
    processors, logits = LogitsProcessors(options, prompt=[0]), array(np.zeros((2, 4), np.float32))
    processors.commit(1)
    assert processors.apply(logits, [(1, 2), ()]).tolist() == [
        [0, -1.25, -0.75, 2],
        [0, -0.75, 0, 2],
    ]
    assert not logits.any()


def test_a_vanishing_temperature_is_greedy():
    scores = LogitsProcessors(SamplingParams(temperature=1e-300), []).apply(LOGITS[None], [()])
    assert (scores + GumbelNoise(0, 50).at(0)).argmax() == LOGITS.argmax()


def test_tensors_get_the_same_noise():
    noise = GumbelNoise(1, 10_000)
    np.testing.assert_allclose(noise.at(2, torch.zeros(1)), noise.at(2), atol=1e-5)


def test_logprobs():
    expected = torch.tensor(LOGITS).log_softmax(0)
    token, logprob, top = logprob_of(4, LOGITS, 3)
    assert (token, logprob) == (4, pytest.approx(expected[4].item(), abs=1e-5))
    assert [token for token, _ in top] == expected.topk(3).indices.tolist()
    assert [logprob for _, logprob in top] == pytest.approx(
        expected.topk(3).values.tolist(), abs=1e-5
    )
    assert logprob_of(4, LOGITS, 0).top == ()
    assert len(logprob_of(4, LOGITS, 99).top) == 50


def test_noise_is_gumbel_into_its_upper_tail():
    noise = GumbelNoise(1, 2_000_000).at(0)
    assert stats.kstest(noise[:100_000], "gumbel_r").pvalue > 0.001
    assert stats.binomtest(int((noise > 9).sum()), len(noise), stats.gumbel_r.sf(9)).pvalue > 0.001


def test_noise_depends_on_seed_choice_position_and_token_alone():
    noise = GumbelNoise(7, 100).at(3)
    np.testing.assert_array_equal(GumbelNoise(7, 133).at(3)[:100], noise)
    for other in (
        GumbelNoise(8, 100).at(3),
        GumbelNoise(7, 100).at(4),
        GumbelNoise(7, 100, choice=1).at(3),
    ):
        assert not (other == noise).any()
