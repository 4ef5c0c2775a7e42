import numpy as np
import pytest
import torch
import transformers
from scipy import stats

from draftline.sampling.logprobs import logprob_of
from draftline.sampling.params import SamplingParams
from draftline.sampling.sampler import Sampler

LOGITS = np.random.default_rng(0).normal(size=350).astype(np.float32) * 2


def scores(sampler, logits):
    return [sampler.native.score(logits[None], 0, token) for token in range(len(logits))]


def noise(size, position=0, **arguments):
    sampler = Sampler(SamplingParams(temperature=1), size, **arguments)
    for _ in range(position):
        sampler.commit(0)
    return np.array(scores(sampler, np.zeros(size, np.float32)))


@pytest.mark.parametrize("top_k", [1, 7, 99, 999])
@pytest.mark.parametrize("top_p", [0.01, 0.8, 1.0])
@pytest.mark.parametrize("min_p", [0.0, 0.2])
def test_sampling_rules_match_transformers(top_k, top_p, min_p):
    seen = sorted([int(LOGITS.argmax()), int(LOGITS.argmin()), 3])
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
    logits, paths = np.stack([LOGITS, LOGITS[::-1]]), [(7, 3), (349 - int(LOGITS.argmax()), 9)]
    expected = processors(torch.tensor([[*seen, *path] for path in paths]), torch.tensor(logits))
    sampler = Sampler(options, len(LOGITS), penalised=seen)
    found = np.array([sampler.distribution(logits, row, path) for row, path in enumerate(paths)])
    np.testing.assert_allclose(found, expected.softmax(1), rtol=1e-4, atol=1e-12)


def test_tokens_that_tie_at_the_top_k_cut_count_towards_top_p():
    sampler = Sampler(SamplingParams(temperature=1, top_k=2, top_p=0.5), 5)
    kept = sampler.distribution(np.log(np.float32([[4, 2, 2, 2, 1]])), 0) > 0
    assert kept.tolist() == [True, True, True, True, False]


def test_penalties_count_the_answer_and_the_path_but_not_the_prompt():
    options = {"frequency_penalty": 0.5, "presence_penalty": 0.25, "logit_bias": {"3": 2}}
    sampler = Sampler(SamplingParams(temperature=1, **options), 4, penalised=[0])
    sampler.commit(1)
    logits = np.zeros((1, 4), np.float32)
    for path, expected in [((1, 2), [0, -1.25, -0.75, 2]), ((), [0, -0.75, 0, 2])]:
        found = np.log(sampler.distribution(logits, 0, path))
        assert found - found[0] == pytest.approx(expected)
    assert not logits.any()


def test_a_vanishing_temperature_is_greedy():
    sampler = Sampler(SamplingParams(temperature=1e-300), len(LOGITS), seed=0)
    assert sampler.sample(LOGITS[None], 0) == LOGITS.argmax()


@pytest.mark.parametrize("options", [{}, {"top_k": 40}, {"top_p": 0.9}, {"min_p": 0.01}], ids=str)
@pytest.mark.parametrize("temperature", [0.3, 1, 5])
def test_skipping_runs_never_skips_the_winner(temperature, options):
    sampler = Sampler(SamplingParams(temperature=temperature, **options), len(LOGITS), seed=5)
    for _ in range(60):
        token = sampler.sample(LOGITS[None], 0)
        assert token == np.argmax(scores(sampler, LOGITS))
        assert token == sampler.sample(torch.from_numpy(LOGITS[None]), 0)
        sampler.commit(token)


@pytest.mark.parametrize("place", [0, 31, 32, 349])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_row_that_is_not_finite_gives_no_token(place, value):
    logits = LOGITS.copy()
    logits[place] = value
    assert Sampler(SamplingParams(), len(logits)).sample(logits[None], 0) == -1


def test_logprobs():
    expected = torch.tensor(LOGITS).log_softmax(0)
    token, logprob, top = logprob_of(4, LOGITS, 3)
    assert (token, logprob) == (4, pytest.approx(expected[4].item(), abs=1e-5))
    assert [token for token, _ in top] == expected.topk(3).indices.tolist()
    assert [logprob for _, logprob in top] == pytest.approx(
        expected.topk(3).values.tolist(), abs=1e-5
    )
    assert logprob_of(4, LOGITS, 0).top == ()
    assert len(logprob_of(4, LOGITS, 999).top) == 350


def test_noise_is_gumbel_and_neighbours_are_independent():
    values = np.concatenate([noise(256, seed=seed) for seed in range(400)])
    assert stats.kstest(values, "gumbel_r").pvalue > 0.001
    assert stats.spearmanr(values[::2], values[1::2]).pvalue > 0.001


def test_unlikely_tokens_of_a_large_vocabulary_win_as_often_as_they_should():
    logits, wins = np.zeros((1, 30_000), np.float32), 0
    logits[0, 0] = np.log(29_999 * 9)
    sampler = Sampler(SamplingParams(temperature=1), 30_000, seed=1)
    for _ in range(20_000):
        wins += sampler.sample(logits, 0) > 0
        sampler.commit(0)
    assert stats.binomtest(wins, 20_000, 0.1).pvalue > 0.001


def test_noise_depends_on_seed_choice_position_and_token_alone():
    values = noise(100, 3, seed=7)
    np.testing.assert_array_equal(noise(133, 3, seed=7)[:100], values)
    for other in (noise(100, 3, seed=8), noise(100, 4, seed=7), noise(100, 3, seed=7, choice=1)):
        assert not (other == values).any()
