"""What the engine relies on from a Model and its caches, on every back end."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.recording import as_on_a_gpu
from support.reference import save
from support.tiny import VOCAB, load

from draftline.backends.model import COMMITTED, SequenceInput, prefill
from draftline.backends.torch.backend import TorchBackend
from draftline.backends.torch.chains import ChainModel
from draftline.checkpoint.registry import open_checkpoint
from draftline.sampling.logits import to_host

WINDOWS = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
SHAPES = {"full": {}, "one-window": {"model_type": "qwen2", **WINDOWS}}
TOKENS = np.random.default_rng(0).integers(VOCAB, size=700).tolist()


def through_torch(folder, device="cpu"):
    return TorchBackend(device, None, False).load(open_checkpoint(folder))


def in_chains(folder, **changes):
    model = through_torch(folder)
    return ChainModel(model.network, replace(model.info, supports_trees=False, **changes))


BACKENDS = {
    "native": load,
    "torch": through_torch,
    "torch-chains": in_chains,
    "torch-recorded": lambda folder: as_on_a_gpu(through_torch(folder)),
    "torch-cuda": lambda folder: through_torch(folder, "cuda"),
}


class Case:
    def __init__(self, model, reference, tolerance):
        self.model, self.reference, self.tolerance = model, reference, tolerance

    def cache_after(self, tokens):
        cache = self.model.new_cache()
        if tokens:
            (output,) = self.model.forward([SequenceInput.chain(cache, tokens)])
            assert output.logits.shape == (0, VOCAB)
        cache.keep(range(len(tokens)))
        return cache

    @torch.no_grad()
    def check(self, logits, text):
        """`logits` are those of the last tokens of `text`."""
        expected = self.reference(torch.tensor([text])).logits[0, -len(logits) :]
        assert to_host(logits).dtype == np.float32
        np.testing.assert_allclose(to_host(logits), expected, atol=self.tolerance)

    def check_next(self, cache, text):
        assert (cache.length, cache.pending) == (len(text), 0)
        self.check(self.model.forward([SequenceInput.chain(cache, [5], [0])])[0].logits, [*text, 5])


@pytest.fixture(scope="module", params=SHAPES)
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, save(folder, SHAPES[request.param])


@pytest.fixture(scope="module", params=BACKENDS)
def case(request, checkpoint):
    if request.param == "torch-cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    folder, reference = checkpoint
    tolerance = 0.03 if request.param == "native" else 2e-4  # native caches are f16
    return Case(BACKENDS[request.param](folder), reference, tolerance)


def test_its_description(case):
    info = case.model.info
    assert (info.vocab_size, info.context_length) == (VOCAB, 1024)
    assert (info.layers, info.hidden_size, info.supports_rollback) == (2, 72, True)
    assert info.parameters == pytest.approx(2 * 72 * (72 + 24 + 24 + 72 + 300), rel=0.01)


@pytest.mark.parametrize(("chunk", "length"), [(1, 20), (7, 70), (61, 610), (350, 700)])
def test_a_text_in_chunks(case, chunk, length):
    cache, logits = case.model.new_cache(), []
    for first in range(0, length, chunk):
        seq = SequenceInput.chain(cache, TOKENS[first : first + chunk], range(chunk))
        logits.append(case.model.forward([seq])[0].logits)  # later passes leave these alone
        cache.keep(range(chunk))
    case.check(np.concatenate([to_host(values) for values in logits]), TOKENS[:length])
    assert cache.nbytes >= length * (2 - len(case.model.info.windows)) * 2 * 24 * 2


@pytest.mark.parametrize("length", [0, 96, 200])
def test_a_prompt_is_read_whole_with_its_hidden_states(case, length):
    model, text = case.model, TOKENS[:length]
    states = prefill(cache := model.new_cache(), model, text, [1])
    case.check_next(cache, text)
    (whole,) = model.forward([SequenceInput.chain(model.new_cache(), TOKENS[:200])], [1])
    np.testing.assert_allclose(states, whole.hidden[:, :length], atol=2e-4)


def test_only_the_wanted_rows_get_logits(case):
    seq = SequenceInput.chain(case.cache_after(TOKENS[:30]), TOKENS[30:50], [3, 4, 17])
    (output,) = case.model.forward([seq])
    for logits, node in zip(output.logits, seq.logits_indices, strict=True):
        case.check(logits[None], TOKENS[: 31 + node])


@pytest.mark.parametrize("size", [1, 2, 5, 12, 24])
@pytest.mark.parametrize("prefix", [0, 5, 40])
def test_a_tree_grown_over_two_passes_and_any_path_kept(case, size, prefix):
    random, prefix = np.random.default_rng([size, prefix]), TOKENS[:prefix]
    tokens = random.integers(VOCAB, size=size).tolist()
    parents = [int(random.integers(max(COMMITTED, node - 3), node)) for node in range(size)]
    paths = []
    for node, parent in enumerate(parents):
        paths.append([*(paths[parent] if parent != COMMITTED else []), node])

    cache, logits = case.cache_after(prefix), []
    for part in (slice(size // 2), slice(size // 2, size)):
        if tokens[part]:
            seq = SequenceInput(cache, tokens[part], parents[part], range(len(tokens[part])))
            logits += list(case.model.forward([seq])[0].logits)
    assert (cache.length, cache.pending) == (len(prefix), size)
    for node, path in enumerate(paths):
        case.check(logits[node][None], prefix + [tokens[index] for index in path])
    path = paths[random.integers(size)]
    cache.keep(path)
    case.check_next(cache, prefix + [tokens[index] for index in path])


def test_a_batch_of_unequal_sequences(case):
    spans = [(0, 0, 1), (10, 75, 83), (100, 103, 200), (130, 199, 202)]
    batch = [
        SequenceInput.chain(case.cache_after(TOKENS[start:new]), TOKENS[new:end], range(end - new))
        for start, new, end in spans
    ]
    for (start, _, end), seq, output in zip(spans, batch, case.model.forward(batch), strict=True):
        case.check(output.logits, TOKENS[start:end])
        seq.cache.keep(range(len(seq.tokens)))
        case.check_next(seq.cache, TOKENS[start:end])


@pytest.mark.parametrize("length", [0, 3, 40])
def test_truncating_to_well_behind_a_window(case, length):
    cache = case.cache_after(TOKENS[:90])
    case.model.forward([SequenceInput.chain(cache, [1, 2])])
    cache.truncate(length)
    case.check_next(cache, TOKENS[:length])


@pytest.mark.parametrize("layers", [[2, 0, 1], [1]])
@torch.no_grad()
def test_hidden_states_of_a_tree(case, layers):
    seq = SequenceInput(case.cache_after(TOKENS[:12]), [7, 8, 9], [COMMITTED, 0, 0], [1])
    (output,) = case.model.forward([seq], layers)
    assert output.hidden.shape == (len(layers), 3, 72)
    for node, path in enumerate([[7], [7, 8], [7, 9]]):
        expected = case.reference(torch.tensor([TOKENS[:12] + path]), output_hidden_states=True)
        for layer, states in zip(layers, output.hidden, strict=True):
            expected_states = expected.hidden_states[layer][0, -1]
            np.testing.assert_allclose(states[node], expected_states, atol=case.tolerance)


@pytest.mark.parametrize("length", [0, 30, 64, 100, 150])
def test_a_fork_and_its_source_go_their_own_ways(case, length):
    before, source = case.model.kv_bytes, case.cache_after(TOKENS[:150])
    fork = source.fork(length)
    for cache, end, tokens in ((fork, length, [1, 2, 3]), (source, 20, TOKENS[200:300])):
        cache.truncate(end)
        case.model.forward([SequenceInput.chain(cache, tokens)])
        cache.keep(range(len(tokens)))
    case.check_next(fork, [*TOKENS[:length], 1, 2, 3])
    case.check_next(source, TOKENS[:20] + TOKENS[200:300])
    assert case.model.kv_bytes >= before + 120 * case.model.info.kv_bytes_per_token
    del source, fork, cache
    assert case.model.kv_bytes == before


def test_a_cache_refuses_what_is_no_path(case):
    cache = case.model.new_cache()
    case.model.forward([SequenceInput(cache, [1, 2], [COMMITTED, COMMITTED], [])])
    for path in ([0, 1], [2], [-1]):
        with pytest.raises(ValueError, match="path"):
            cache.keep(path)
    with pytest.raises(ValueError, match="length"):
        cache.truncate(1)
    cache.keep([1])
    case.check_next(cache, [2])
