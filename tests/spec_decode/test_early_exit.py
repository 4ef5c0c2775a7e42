"""An early exit's adapter."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import heads
from support.probe import Probe
from support.tiny import VOCAB, write_model

from draftline import LLM, ModelError
from draftline.backends.model import prefill
from draftline.sampling.logits import to_host


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Its later layers change little, so an early exit is often right."""
    folder = write_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=4)
    tensors = load_file(folder / "model.safetensors")
    for name in (
        f"model.layers.{at}.{part}_proj.weight"
        for at in (2, 3)
        for part in ("mlp.down", "self_attn.o")
    ):
        tensors[name] *= 0.1
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_adapters_logits(backend, deep, tmp_path):
    expected, weights = heads.exit_adapter(tmp_path), load_file(deep / "model.safetensors")
    engine = LLM(deep, draft=tmp_path, backend=backend, draft_weights="f32")._runtime.engine
    target, text, length = (
        engine.target,
        np.random.default_rng(0).integers(VOCAB, size=112).tolist(),
        104,
    )

    def states_of(tokens):
        return prefill(target.new_cache(), target, tokens, range(3))

    cache = target.new_cache()
    session = Probe(
        engine.drafters[0],
        text[:length],
        hidden_states=lambda layer: states_of(text[: length - 1])[layer],
        target_cache=cache,
    )
    for committed in (3, 1, 2):
        prefill(cache, target, text[cache.length : length - 1])
        right = tuple(text[length : length + 3])
        for paths in ([()], [(9,), right[:1]], [right, (9, 8), (7, 6, 5)]):
            for path, logits in zip(paths, session.logits(paths), strict=True):
                wanted = expected(weights, states_of([*text[:length], *path]), text[:length], path)
                np.testing.assert_allclose(to_host(logits), wanted, atol=0.03, rtol=1e-3)
        cache.keep([])
        session.observe(text[length : length + committed])
        length += committed


def test_an_adapter_for_a_deeper_target(target, tmp_path):
    heads.exit_adapter(tmp_path)
    with pytest.raises(ModelError, match="exits after 2 layers and the target has 2"):
        LLM(target, draft=tmp_path)
