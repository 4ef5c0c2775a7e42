"""Each published layout against plain arithmetic, on both back ends."""

import os
import pickle
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import heads
from support.heads import REDUCED, TARGET_LAYERS, eagle1, eagle3, medusa, vllm_medusa
from support.probe import Probe
from support.tiny import VOCAB, edit_json, write_model

from draftline import LLM, ModelError
from draftline.backends.model import SequenceInput
from draftline.sampling.logits import to_host
from draftline.spec_decode.registry import load_drafters


def specforge(folder):
    """It names the outputs of layers 1, 3 and 4, which are the inputs that `eagle3` fuses."""
    logits = eagle3(folder)
    edit_json(folder / "config.json", eagle_config={"eagle_aux_hidden_state_layer_ids": [1, 3, 4]})
    return logits


QWEN = {"model_type": "qwen3", "head_dim": heads.DIM}
LAYOUTS = {
    "eagle1": eagle1,
    "eagle1 pickled": partial(eagle1, file="pytorch_model.bin", bias=False, rope_theta=300.0),
    "eagle1 for qwen2": partial(eagle1, qkv_bias=True, model_type="qwen2"),
    "eagle3": eagle3,
    "eagle3 pickled": partial(eagle3, embedding=True, file="pytorch_model.bin"),
    "specforge": specforge,
    "speculators": partial(eagle3, speculators={}),
    **{
        flag: partial(eagle3, speculators={flag: True})
        for flag in ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
    },
    "other layers": partial(eagle3, speculators={"eagle_aux_hidden_state_layer_ids": [1, 7]}),
    "qwen3 layer": partial(eagle3, speculators={"transformer_layer_config": QWEN}),
    "medusa": medusa,
    "medusa pickled": partial(medusa, file="medusa_lm_head.pt", prefix="medusa_head."),
    "medusa with no outputs": partial(medusa, outputs=False),
    "vllm": vllm_medusa,
    "vllm reduced": partial(vllm_medusa, truncated_vocab_size=REDUCED, medusa_fc_bias=True),
    "vllm shared": partial(vllm_medusa, original_lm_head=True),
}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=TARGET_LAYERS)


@pytest.fixture(scope="module", params=["native", "torch", "torch padded"])
def llm(request, deep):
    llm = LLM(deep, draft=None, backend=request.param.split()[0], draft_weights="f32")
    if "padded" in request.param:  # as on a GPU
        llm._runtime.engine.target.network.pads_to_buckets = True
    return llm


@pytest.mark.parametrize("layout", LAYOUTS)
def test_logits_over_several_steps(layout, llm, deep, tmp_path):
    expected, target = LAYOUTS[layout](tmp_path), llm._runtime.engine.target
    (drafter,) = load_drafters(tmp_path, llm._runtime.target)
    text = np.random.default_rng(0).integers(VOCAB, size=110).tolist()
    (output,) = target.forward(
        [SequenceInput.chain(target.new_cache(), text)], range(TARGET_LAYERS + 1)
    )
    weights, length = load_file(deep / "model.safetensors"), 104
    session = Probe(
        drafter, text[:length], hidden_states=lambda layer: output.hidden[layer, : length - 1]
    )
    for committed in (3, 1, 2):
        right = tuple(text[length : length + 3])
        for paths in ([()], [(9,), right[:1]], [right, (9, 8), (7, 6, 5)]):
            for path, logits in zip(paths, session.logits(paths), strict=True):
                wanted = expected(weights, output.hidden[:, : length - 1], text[:length], path)
                np.testing.assert_allclose(to_host(logits), wanted, atol=0.03, rtol=1e-3)
        session.observe(text[length : length + committed])
        length += committed


@pytest.mark.parametrize("layout", ["eagle1", "eagle3", "speculators", "medusa", "vllm"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": 48}, "hidden size of 72 and the target's is 48"),
        ({"vocab_size": 300}, "vocabulary of 258 and the target's is 300"),
    ],
)
def test_a_head_for_another_target(layout, change, message, tmp_path):
    LAYOUTS[layout](tmp_path / "head")
    with pytest.raises(ModelError, match=message):
        LLM(write_model(tmp_path / "target", **change), draft=tmp_path / "head")


def test_states_of_the_wrong_shape(deep, tmp_path):
    eagle3(tmp_path)
    head = LLM(deep, draft=tmp_path)._runtime.engine.drafters[0].model
    for shape, from_target in [
        ((1, 71), False),
        ((2, 72), False),
        ((1, 72), True),
        ((0, 72), False),
    ]:
        states = np.zeros(shape, np.float32)
        with pytest.raises(ValueError, match="one state"):
            head.forward([SequenceInput(head.new_cache(), [1], [-1], [], states, from_target)])


def test_a_head_for_a_deeper_target(target, tmp_path):
    LAYOUTS["other layers"](tmp_path)
    with pytest.raises(ModelError, match="reads layers 1, 7 and the target has 2"):
        LLM(target, draft=tmp_path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensors: tensors.pop("norm.weight"), "norm.weight is missing"),
        (
            lambda tensors: tensors.update({"gate.weight": tensors["norm.weight"]}),
            "'gate.weight' has no place",
        ),
        (lambda tensors: tensors.update(d2t=tensors["d2t"] + VOCAB), "outside the vocabulary"),
        (
            lambda tensors: tensors.update({"fc.weight": tensors["fc.weight"][:5]}),
            "fc.weight has shape",
        ),
    ],
)
def test_tensors_are_never_guessed_at(spoil, message, deep, tmp_path):
    eagle3(tmp_path)
    spoil(tensors := load_file(tmp_path / "model.safetensors"))
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=message):
        LLM(deep, draft=tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"speculators_model_type": "peagle"}, "kind peagle"),
        ({"draftline_format_version": 99}, "later draftline"),
    ],
)
def test_unknown_kinds(change, message, deep, tmp_path):
    LAYOUTS["speculators"](tmp_path)
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(ModelError, match=message):
        LLM(deep, draft=tmp_path)


def test_a_pickle_may_hold_only_tensors(deep, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    LAYOUTS["eagle1 pickled"](tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps({"fc.weight": Trap()}, protocol=2))
    with pytest.raises(ModelError, match="more than tensors"):
        LLM(deep, draft=tmp_path)
    assert not (tmp_path / "sprung").exists()


def test_a_converted_head_runs_without_pytorch(deep, tmp_path):
    LAYOUTS["eagle3 pickled"](tmp_path)
    LLM(deep, draft=tmp_path)
    program = (
        "import sys, draftline;"
        "llm = draftline.LLM(sys.argv[1], draft=sys.argv[2], draft_tokens=2, device='cpu');"
        "assert llm.generate('hi', max_tokens=8).stats.drafted_tokens;"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, deep, tmp_path], check=True)
