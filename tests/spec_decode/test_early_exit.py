"""An early exit's adapter, and verification that resumes where drafting stopped."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import heads
from support.families import CASES
from support.tiny import VOCAB, load, write_family, write_model

from draftline import LLM, ModelError
from draftline.backends.model import Resumption, SequenceInput, prefill
from draftline.backends.native.model import NativeModel
from draftline.sampling.logits import to_host
from draftline.spec_decode.base import SessionContext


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
    session = engine.drafters[0].start(
        SessionContext(
            prompt=tuple(text[:length]),
            prediction=(),
            vocab_size=VOCAB,
            hidden_states=lambda layer: states_of(text[: length - 1])[layer],
            target_cache=cache,
        )
    )
    for committed in (3, 1, 2):
        prefill(cache, target, text[cache.length : length - 1])
        right = tuple(text[length : length + 3])
        for paths in ([()], [(9,), right[:1]], [right, (9, 8), (7, 6, 5)]):
            for path, logits in zip(paths, session.propose(paths), strict=True):
                wanted = expected(weights, states_of([*text[:length], *path]), text[:length], path)
                np.testing.assert_allclose(to_host(logits), wanted, atol=0.03, rtol=1e-3)
        cache.keep([])
        session.observe(text[length : length + committed])
        length += committed


@pytest.mark.parametrize("weights", ["f32", "w8a8"])
@pytest.mark.parametrize(("family", "layer"), [("llama", 1), ("qwen3-moe", 1), ("gemma4-small", 5)])
@pytest.mark.parametrize("count", [3, 5])
def test_a_resumed_pass_gives_the_same_bits(count, family, layer, weights, tmp_path):
    """Beside another sequence's prefill. Drafting leaves a token that is not verified."""
    model = load(write_family(tmp_path, CASES[family]), weights)
    tokens, parents = [20, 21, 22, 23, 24][:count], [-1, 0, 1, 1, 0][:count]
    cache, fresh, layers = model.new_cache(), model.new_cache(), [layer, model.info.layers]
    for own in (cache, fresh):
        prefill(own, model, range(70))
    (expected,) = model.forward([SequenceInput(fresh, tokens, parents, range(len(tokens)))], layers)

    first_layers = model.without(range(2 * layer, 2 * model.info.layers))
    (early,) = first_layers.forward(
        [SequenceInput(cache, [9, 20, 21, 22], [-1, -1, 1, 2], [])], [layer]
    )
    indices = [1, 2, 3, 4, 5][:count]
    resumption = Resumption(layer, [1, 2, 3, -1, -1][:count], early.hidden[0, 1:])
    moved = [-1, *(indices[parent] for parent in parents[1:])]
    resumed = SequenceInput(cache, tokens, moved, range(len(tokens)), resumption=resumption)
    _, found = model.forward([SequenceInput.chain(model.new_cache(), [1, 2, 3]), resumed], layers)
    np.testing.assert_array_equal(found.logits, expected.logits)
    np.testing.assert_array_equal(found.hidden, expected.hidden)

    cache.keep(indices[:3])
    fresh.keep([0, 1, 2])
    after = (
        model.forward([SequenceInput.chain(own, [30], [0])])[0].logits for own in (cache, fresh)
    )
    np.testing.assert_array_equal(*after)


@pytest.mark.parametrize("draft", ["exit:2", "adapter"])
def test_no_token_goes_through_the_first_layers_twice(draft, deep, tmp_path, monkeypatch):
    heads.exit_adapter(tmp_path)
    llm = LLM(deep, draft=tmp_path if draft == "adapter" else draft, draft_tokens=3)
    expected, forward, begun = (
        llm.generate("hi", max_tokens=30, speculate=False),
        NativeModel.forward,
        [],
    )

    def counting(self, batch, *layers):
        if not self.layout.head:
            begun.extend(
                len(seq.tokens) - (len(seq.resumption.states) if seq.resumption else 0)
                for seq in batch
            )
        return forward(self, batch, *layers)

    monkeypatch.setattr(NativeModel, "forward", counting)
    llm.clear_cache()
    result = llm.generate("hi", max_tokens=30)
    assert result == expected and (result.stats.accepted_tokens or draft == "adapter")
    assert sum(begun) == len("hi") + result.stats.target_passes + result.stats.drafted_tokens


def test_an_adapter_for_a_deeper_target(target, tmp_path):
    heads.exit_adapter(tmp_path)
    with pytest.raises(ModelError, match="exits after 2 layers and the target has 2"):
        LLM(target, draft=tmp_path)
