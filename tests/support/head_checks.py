"""Compares a head's draft logits with a reference's, and makes a language to train heads on."""

from itertools import chain

import numpy as np
import torch

from draftline import LLM
from draftline.backends.model import prefill
from draftline.sampling.logits import to_host
from support.probe import Probe
from support.tiny import VOCAB


def _dense(row):
    if not isinstance(row, list):
        return np.maximum(to_host(row), -1e9)
    dense = np.full(VOCAB, -1e9)
    for token, probability in row:
        dense[token] = np.log(probability)
    return dense


def check_logits(llm, module, expected, length=104):
    """At several depths, after steps that accept some of their draft and steps that accept none."""
    target, (drafter,) = llm._runtime.engine.target, llm._runtime.engine.drafters
    text, cache = (
        np.random.default_rng(0).integers(VOCAB, size=length + 9).tolist(),
        target.new_cache(),
    )
    layers = range(target.info.layers + 1)
    states = prefill(target.new_cache(), target, text, layers)
    session = Probe(
        drafter,
        text[:length],
        hidden_states=lambda layer: states[layers[layer], : length - 1],
        target_cache=cache,
    )
    for committed in (3, 1, 2):
        prefill(cache, target, text[cache.length : length - 1])
        right = tuple(text[length : length + 3])
        calls = [[()], [(9,), right[:1]], [right, (9, 8), (7, 6, 5)]]
        has_one_call = drafter.cost(target.info).depth > 1
        deepest = [tuple(range(depth)) for depth in range(4, drafter.cost(target.info).depth)]
        for paths in [[*chain(*calls), *deepest]] if has_one_call else calls:
            for path, logits in zip(paths, session.logits(paths), strict=True):
                with torch.no_grad():
                    wanted = expected(module, text[:length], path).numpy()
                assert wanted[wanted > -1e8].std() > (0.1 if isinstance(logits, list) else 0.5)
                np.testing.assert_allclose(_dense(logits), wanted, atol=0.03, rtol=1e-3)
        session.observe(text[length : length + committed])
        length += committed


def load(folder, draft, backend="native", **more):
    return LLM(folder, draft=draft, backend=backend, draft_weights="f32", **more)


def toy_texts(count, length, seed):
    """Mostly, a token is given by the two before it."""
    table, random = np.random.default_rng(0).integers(9, size=(9, 9)), np.random.default_rng(seed)
    texts = random.integers(9, size=(count, length))
    for at in range(2, length):
        follows = table[texts[:, at - 2], texts[:, at - 1]]
        texts[:, at] = np.where(random.random(count) < 0.9, follows, texts[:, at])
    return torch.from_numpy(texts)
