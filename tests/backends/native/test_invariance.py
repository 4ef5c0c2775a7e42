"""A token's logits are the same bits whatever else is in the pass."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.families import MIXTURES_AND_HYBRIDS
from support.gguf_files import WHOLE_SPANS, write_quantised
from support.tiny import FORMATS, VOCAB, load, write_family, write_model

from draftline.backends.model import COMMITTED, SequenceInput
from draftline.checkpoint.tensors import BLOCK_TYPES

SHAPES = {
    "grouped": {},
    "windowed": {"model_type": "mistral", "sliding_window": 8},
    "wide-heads": {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 80},
}
TOKENS = np.random.default_rng(0).integers(VOCAB, size=200).tolist()

MODELS = [("grouped", weights) for weights in FORMATS]
# Attention is the same in every format, so most of its shapes are left to the long runs.
MODELS += [
    pytest.param((shape, weights), marks=() if weights == "int4" else pytest.mark.simulation)
    for shape in ("windowed", "wide-heads")
    for weights in FORMATS
]
MODELS += [("whole spans", weights) for weights in ("int4", *BLOCK_TYPES)]
MODELS += [("qwen3.5-moe", "w8a8"), ("lfm2-biases", "f32"), ("gpt-oss", "int4")]
MODELS += [("gemma4-small", "int8"), ("gemma4-moe", "bf16")]

pytestmark = pytest.mark.usefixtures("instruction_set")


@pytest.fixture(scope="module", params=MODELS, ids="-".join)
def load_model(request, tmp_path_factory):
    (shape, weights), source = request.param, tmp_path_factory.mktemp("model")
    if weights in BLOCK_TYPES:
        source, weights = write_quantised(source, weights, num_hidden_layers=1), "stored"
    elif shape in MIXTURES_AND_HYBRIDS:
        write_family(source, MIXTURES_AND_HYBRIDS[shape])
    else:
        write_model(source, **SHAPES.get(shape, WHOLE_SPANS | {"num_hidden_layers": 1}))
    return partial(load, source, weights)


def logits_of(model, tokens, chunk=1, cache=None):
    cache, logits = cache or model.new_cache(), []
    for first in range(0, len(tokens), chunk):
        part = tokens[first : first + chunk]
        logits += list(
            model.forward([SequenceInput.chain(cache, part, range(len(part)))])[0].logits
        )
        cache.keep(range(len(part)))
    assert np.isfinite(logits).all()
    return np.array(logits)


def cache_after(model, tokens):
    cache = model.new_cache()
    model.forward([SequenceInput.chain(cache, tokens)])
    cache.keep(range(len(tokens)))
    return cache


def test_chains_and_prefill_chunks_of_any_length(load_model):
    model = load_model()
    expected = logits_of(model, TOKENS)
    for chunk in [*range(2, 33), 63, 64, 65, 96, 200]:
        assert_array_equal(logits_of(model, TOKENS, chunk), expected)


def test_rows_read_without_logits(load_model):
    model = load_model()
    expected, cache = logits_of(model, TOKENS[:90]), cache_after(model, TOKENS[:70])
    logits = model.forward([SequenceInput.chain(cache, TOKENS[70:90], [3, 4, 19])])[0].logits
    assert_array_equal(logits, expected[[73, 74, 89]])


def test_thread_counts(load_model):
    expected = logits_of(load_model(threads=1), TOKENS[:80])
    for threads in (2, 3, 7):
        assert_array_equal(logits_of(load_model(threads), TOKENS[:80], 13), expected)


def test_trees_and_the_path_that_is_kept(load_model):
    model, random = load_model(), np.random.default_rng(1)
    for size in range(1, 33):
        prefix = TOKENS[: random.choice([0, 3, 50, 60])]
        tokens = random.integers(VOCAB, size=size).tolist()
        parents = [int(random.integers(max(COMMITTED, node - 4), node)) for node in range(size)]
        paths = []
        for node, parent in enumerate(parents):
            paths.append([*(paths[parent] if parent != COMMITTED else []), node])

        cache, logits, split = cache_after(model, prefix), [], random.integers(size)
        for part in (slice(split), slice(split, size)):  # grown over two passes
            seq = SequenceInput(cache, tokens[part], parents[part], range(len(tokens[part])))
            logits += list(model.forward([seq])[0].logits)
        before = cache_after(model, prefix)
        for node, path in enumerate(paths):
            text = [tokens[index] for index in path]
            assert_array_equal(
                logits[node], logits_of(model, text, 32, before.fork(len(prefix)))[-1]
            )

        cache.keep(path)
        assert (cache.length, cache.pending) == (len(prefix) + len(path), 0)
        assert_array_equal(
            logits_of(model, [5], 1, cache), logits_of(model, [*prefix, *text, 5], 99)[-1:]
        )


def test_batches(load_model):
    model = load_model()
    spans = [(0, 0, 1), (10, 75, 83), (100, 103, 125), (130, 199, 200)]
    batch = [
        SequenceInput.chain(
            cache_after(model, TOKENS[start:new]), TOKENS[new:end], range(end - new)
        )
        for start, new, end in spans
    ]
    for (start, new, end), output in zip(spans, model.forward(batch), strict=True):
        assert_array_equal(output.logits, logits_of(model, TOKENS[start:end])[new - start :])


def test_a_truncated_cache(load_model):
    model = load_model()
    cache = cache_after(model, TOKENS[:40] + TOKENS[::-1])
    before = cache.nbytes
    cache.truncate(40)
    after_chain = cache.matrix_bytes
    pages = 3 * sum(page_bytes for _, page_bytes in cache.groups)
    assert before - cache.nbytes == pages + 200 * cache.record_bytes + after_chain
    assert_array_equal(
        logits_of(model, TOKENS[40:80], 7, cache), logits_of(model, TOKENS[:80])[40:]
    )


def test_other_x86_sets_give_the_bits_of_avx2(load_model, instruction_set, monkeypatch):
    if not instruction_set.startswith(("avx512", "avxvnni")):
        pytest.skip("only these round as AVX2 does")
    wide = logits_of(load_model(), TOKENS, 7)
    monkeypatch.setenv("DRAFTLINE_KERNELS", "avx2")
    assert_array_equal(wide, logits_of(load_model(), TOKENS, 7))
