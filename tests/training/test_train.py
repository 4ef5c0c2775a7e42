import json
import logging
import re
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import reference
from support.families import CASES
from support.tiny import VOCAB, write_model

from draftline import LLM
from draftline.backends.model import SequenceInput
from draftline.backends.native.model import NativeModel
from draftline.training import job
from draftline.training.checkpoint import TrainingState
from draftline.training.learner import Teacher
from draftline.training.loop import Loop
from draftline.training.states import States
from draftline.training.subspace import width_for

SIZE = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 4}


def prompts(count, seed):
    random = np.random.default_rng(seed)
    return ["".join(random.choice(list("abcdefghijklmnop"), 6)) for _ in range(count)]


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """A target that goes through 24 tokens in a random order, with some noise from its layers."""
    place = tmp_path_factory.mktemp("training")
    tensors = load_file(write_model(place / "target", **SIZE) / "model.safetensors")
    for name in tensors:
        tensors[name] *= 0.03 if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
    order = 64 + np.random.default_rng(0).permutation(24)  # the letters from a
    tensors["lm_head.weight"][:] = 0
    tensors["lm_head.weight"][np.roll(order, -1)] = tensors["model.embed_tokens.weight"][order]
    save_file(tensors, place / "target/model.safetensors")
    write_model(place / "small", seed=5, **SIZE | {"num_hidden_layers": 1})
    (place / "prompts.txt").write_text("\n".join(prompts(48, 0)))
    return place


def arguments(place, kind, out, *more):
    given = ["train", kind, "-m", place / "target", "--prompts", place / "prompts.txt"]
    given += ["--out", out, "--raw", "--max-tokens", 24, "--threads", 1, "--device", "cpu", *more]
    return [*map(str, given + ["--draft", place / "small"] * (kind == "draft"))]


@pytest.fixture
def train(place, command):
    def run(*given):
        threads = torch.get_num_threads()
        try:
            status, _, run.errors = command(*arguments(place, *given))
            return status
        finally:
            torch.set_num_threads(threads)
            AcceleratorState._reset_state(reset_partial_state=True)

    return run


def accepted(place, draft):
    """By position, on prompts that it has not seen."""
    llm = LLM(place / "target", draft=draft, draft_tokens=2)
    results = llm.generate_batch(prompts(12, 1), max_tokens=24)
    passes = sum(result.stats.target_passes for result in results)
    return [
        sum([*result.stats.accepted_by_position, 0][at] for result in results) / passes
        for at in (0, 1)
    ]


@pytest.mark.parametrize("kind", ["eagle3", "medusa", "exit", "draft"])
@pytest.mark.simulation
def test_acceptance_rises(kind, place, train, tmp_path, caplog):
    assert train(kind, tmp_path / "untrained", "--epochs", 0.001) == 0
    with caplog.at_level(logging.INFO):
        caplog.clear()
        assert train(kind, tmp_path / "trained", "--epochs", 16) == 0
    before, after = (accepted(place, tmp_path / name) for name in ("untrained", "trained"))
    assert before[0] < 0.15 and after[0] > 0.6 and after[1] > 0.4

    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", caplog.text)]
    held_out = [float(share) for share in re.findall(r"held-out .*: ([\d.]+)%", caplog.text)]
    assert losses[-1] < losses[0] and held_out[-1] > held_out[0] + 25
    left = {path.name for path in (tmp_path / "trained").rglob("*") if "token" not in path.name}
    assert left - {"generation_config.json"} == {
        "config.json",
        "model.safetensors",
        "data",
        "answers-0.jsonl",
    }


@pytest.mark.parametrize("kind", ["eagle3", "medusa", "exit"])
@pytest.mark.simulation
def test_a_narrow_head_drafts_as_it_did_in_training(
    kind, place, train, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(job, "width_for", lambda tokens, hidden_size: 32)
    with caplog.at_level(logging.INFO):
        assert train(kind, tmp_path, "--epochs", 16) == 0
    held_out = float(re.search(r"at the end: ([\d.]+)%", caplog.text)[1]) / 100
    assert held_out > 0.8 and accepted(place, tmp_path)[0] == pytest.approx(held_out, abs=0.15)
    if kind != "medusa":
        assert shapes_in(tmp_path)["embed_tokens.weight"] == [VOCAB, 32]


def shapes_in(folder):
    with safe_open(folder / "model.safetensors", "pt") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


@pytest.mark.parametrize(("flags", "format"), [([], "w8a8"), (["--weights", "stored"], "f32")])
def test_answers_are_in_an_integer_format_unless_another_is_named(
    flags, format, train, tmp_path, monkeypatch
):
    formats, forward = set(), NativeModel.forward

    def noting(self, *given):
        formats.add(self.layout.output.format)
        return forward(self, *given)

    monkeypatch.setattr(NativeModel, "forward", noting)
    assert train("medusa", tmp_path, "--epochs", 0.001, *flags) == 0
    assert formats == {format}


def test_the_width_grows_with_the_text():
    widths = [width_for(tokens, 2048) for tokens in (100, 400_000, 10**6, 10**7)]
    assert widths == sorted(set(widths)) and widths[-1] == 2048 and width_for(100, 48) == 48


def test_the_target_is_not_run_again(place, train, tmp_path, monkeypatch):
    flags = ["--data", tmp_path / "data", "--epochs", 1]
    assert train("medusa", tmp_path / "first", *flags) == 0
    monkeypatch.setattr(States, "_best_logits", None)
    monkeypatch.setattr(NativeModel, "forward", None)
    for kind in ("eagle3", "exit", "draft"):
        assert train(kind, tmp_path / kind, *flags) == 0


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_teacher_has_the_scale_of_the_targets_logits(backend, tmp_path):
    reference.save(tmp_path, CASES["granite"] | {"logits_scaling": 6.0})
    target, text = LLM(tmp_path, draft=None, backend=backend)._runtime.target, [5, 6, 7]
    (output,) = target.model.forward(
        [SequenceInput.chain(target.model.new_cache(), text, [0, 1, 2])], [2]
    )
    teacher = Teacher.of(target, torch.device("cpu"))
    np.testing.assert_allclose(
        output.hidden[0] @ teacher.output.numpy().T, output.logits, atol=1e-3
    )
    best = States(tmp_path, target, [2], 0, 1).of([*text, 8])["best_logits"]
    np.testing.assert_allclose(-best[:, 1], np.diff(np.sort(output.logits))[:, -1], atol=1e-3)


@pytest.mark.parametrize("kind", ["eagle3", "medusa", "exit"])
def test_on_pytorch_with_mixed_precision_and_no_disk(kind, place, train, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    flags = ["--backend", "torch", "--disk", 0, "--data", tmp_path / "data", "--epochs", 0.5]
    assert train(kind, tmp_path / "head", *flags) == 0
    assert not list((tmp_path / "data").rglob("*.safetensors"))
    assert LLM(place / "target", draft=tmp_path / "head").generate("ab", max_tokens=4).token_ids


def test_answers_are_shared_and_the_disk_is_bounded(place, train, tmp_path, caplog):
    flags = ["--data", tmp_path / "data", "--epochs", 1, "--disk", "100kB"]
    assert train("medusa", tmp_path / "first", *flags) == 0
    answers = (tmp_path / "data/answers-0.jsonl").read_text()
    assert train("eagle3", tmp_path / "second", *flags) == 0
    assert (tmp_path / "data/answers-0.jsonl").read_text() == answers
    assert len(answers.splitlines()) == 48
    assert 50e3 < sum(path.stat().st_size for path in tmp_path.glob("data/*/*/*")) < 102e3


@pytest.mark.simulation
def test_it_goes_on_after_a_kill(place, train, tmp_path, caplog):
    flags, path = ["--epochs", 16, "--minutes", 0.2], tmp_path / "checkpoint.pt"
    command = [sys.executable, "-m", "draftline", *arguments(place, "medusa", tmp_path)]
    with subprocess.Popen([*command, "--epochs", "9999", "--minutes", "0.2"]) as process:
        while process.poll() is None and not (path.exists() and torch.load(path)["batches"]):
            time.sleep(0.02)
        process.kill()
    stored = torch.load(path)
    assert stored["format_version"] == 2 and not (tmp_path / "config.json").exists()
    assert train("eagle3", tmp_path, *flags) == 2
    with caplog.at_level(logging.INFO):
        assert train("medusa", tmp_path, *flags) == 0
    assert f"at step {stored['batches']}:" in caplog.text and "answered" not in caplog.text
    assert (tmp_path / "config.json").exists() and not path.exists()


def test_a_run_that_goes_on_ends_as_one_that_never_stopped(place, train, tmp_path, monkeypatch):
    assert train("eagle3", tmp_path / "whole", "--epochs", 2) == 0
    step = Loop._step

    def interrupted(self, shared, optimiser, batch):
        if self.checkpoint.batches == 5:
            self._save(optimiser)
            raise KeyboardInterrupt
        return step(self, shared, optimiser, batch)

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_step", interrupted)
        assert train("eagle3", tmp_path / "broken", "--epochs", 2) == 130
    assert train("eagle3", tmp_path / "broken", "--epochs", 2) == 0
    whole, broken = (
        (tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "broken")
    )
    assert whole == broken


@pytest.mark.simulation
def test_two_processes(place, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", str(port), "-m", "draftline"]
    command = [*launcher, *arguments(place, "eagle3", tmp_path, "--epochs", 24)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    files = [
        (tmp_path / f"data/answers-{index}.jsonl").read_text().splitlines() for index in (0, 1)
    ]
    assert [len(lines) for lines in files] == [24, 24]
    assert len({json.loads(row)["key"] for lines in files for row in lines}) == 48
    assert accepted(place, tmp_path)[0] > 0.6


def test_mistakes(place, train, tmp_path):
    def refused(message, *given):
        assert train(*given) == 2
        assert message in train.errors

    refused("one of eagle3, medusa, draft", "eagle9", tmp_path)
    refused("--minutes must be", "medusa", tmp_path, "--minutes", -1)
    refused("leave out --draft", "medusa", tmp_path, "--draft", "x")
    refused("holds a model already", "medusa", place / "small")
    (tmp_path / "few.txt").write_text("one\ntwo")
    refused("only 2 of the prompts", "medusa", tmp_path / "few", "--prompts", tmp_path / "few.txt")
    (tmp_path / "checkpoint.pt").write_bytes(b"junk")
    refused("remove it to start", "medusa", tmp_path)
    torch.save({"format_version": 3}, tmp_path / "checkpoint.pt")
    refused("later draftline", "medusa", tmp_path)
    TrainingState("another job", [], 0).write(tmp_path / "checkpoint.pt")
    refused("another kind, model or prompts", "medusa", tmp_path)
