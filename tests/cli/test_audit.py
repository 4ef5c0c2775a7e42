import json

import numpy as np
import pytest
from scipy.special import softmax
from support import heads
from support.tiny import EOS, write_model, write_tokenizer

from draftline.backends.torch.network import Network
from draftline.backends.torch.slots import SlotCache
from draftline.bench.bias import BiasTest
from draftline.engine.engine import Engine
from draftline.sampling.rejection import RejectionSampler

QUICK = ["--limit=2", "--max-tokens=24", "--samples=300", "--threads=1", f"--logit-bias={EOS}=-9"]


@pytest.fixture
def audit(command, target):
    def run(*more, model=target):
        status, output, _ = command("audit", "-m", model, "--json", *QUICK, *more)
        result = json.loads(output)
        assert status == (not result["passed"])
        return result["passed"], {check["name"]: check for check in result["checks"]}

    return run


@pytest.mark.parametrize(
    "method",
    [
        *("model", "translated", "lookup", "learned", "skip", "exit:1", "self:int4"),
        *("eagle1", "eagle3", "medusa"),
    ],
)
def test_every_drafter_passes(method, audit, tmp_path):
    model, named = write_model(tmp_path / "target", num_hidden_layers=8), method
    if method in ("model", "translated"):
        named = write_model(tmp_path / "draft", num_hidden_layers=8, blur=0.03)
        if method == "translated":
            write_tokenizer(named, reverse=True)
    elif hasattr(heads, method):
        getattr(heads, method)(named := tmp_path / "head")
    passed, checks = audit("--draft", named, model=model)
    assert passed and list(checks) == ["greedy", "seeded", "unseeded"]
    assert all(check["drafts_checked"] for check in checks.values())
    assert checks["unseeded"]["tokens"] >= 300 and 0 < checks["unseeded"]["detectable_shift"] < 0.2


def test_the_rejection_verifier_passes(audit, draft):
    passed, checks = audit("--draft", draft, "--verifier=rejection", "--top-k=20")
    assert passed and checks["unseeded"]["drafts_accepted"] > 100


@pytest.mark.parametrize("fault", ["accepts every draft", "is lenient with likely tokens"])
def test_a_biased_verifier_fails(fault, audit, tmp_path, monkeypatch):
    exact = RejectionSampler._test

    def biased(self, target, draws):
        draws = list(draws)
        if draws and (fault == "accepts every draft" or target[draws[0].token] > 0.01):
            return draws[0].token
        return exact(self, target, draws)

    monkeypatch.setattr(RejectionSampler, "_test", biased)
    draft = write_model(tmp_path, blur=0.2)
    passed, checks = audit("--draft", draft, "--verifier=rejection", "--samples=2000")
    assert not passed and checks["greedy"]["passed"] and checks["unseeded"]["biased"]


def test_a_broken_rollback_fails(audit, command, target, draft, monkeypatch):
    class KeepsTheFirstBranch:
        def __init__(self, item):
            self.cache, self.parents = item.sequence.cache, list(item.model_input().parents)

        length = property(lambda self: self.cache.length)

        def keep(self, path):
            wrong = list(path[:1])
            while len(wrong) < len(path) and wrong[-1] in self.parents:
                wrong.append(self.parents.index(wrong[-1]))
            self.cache.keep(wrong if len(wrong) == len(path) else path)

    commit = Engine._commit

    def broken(self, item, output):
        item.sequence.cache = stand_in = KeepsTheFirstBranch(item)
        commit(self, item, output)
        item.sequence.cache = stand_in.cache

    monkeypatch.setattr(Engine, "_commit", broken)
    passed, checks = audit("--draft", draft, "--samples=0")
    assert not passed and checks["greedy"]["differences"][0]["cause"] == "fault"
    status, output, _ = command("audit", "-m", target, "--draft", draft, *QUICK)
    assert status == 1 and "FAILED" in output and "logit gap" in output


def test_rounding_on_pytorch_is_told_from_a_fault(audit, draft, monkeypatch):
    output = Network.output

    def rounds_by_pass_size(self, logits, hidden):  # as most processors do, but not all
        return output(self, logits * (1 + (self.dtype.itemsize == 2) * len(logits) / 64), hidden)

    monkeypatch.setattr(Network, "output", rounds_by_pass_size)
    flags = ["--draft", draft, "--dtype=bfloat16", "--samples=0"]
    passed, checks = audit(*flags)
    found = [difference for check in checks.values() for difference in check["differences"]]
    assert passed and found and all(difference["cause"] == "rounding" for difference in found)

    keep = SlotCache.keep

    def swaps_in_a_dropped_row(self, path):
        if 1 < len(path) < self.pending:
            dropped = min(set(range(self.pending)) - set(path))
            at, other = self.length + path[-1], self.length + dropped
            self.slots[at], self.slots[other] = self.slots[other], self.slots[at]
        keep(self, path)

    monkeypatch.setattr(SlotCache, "keep", swaps_in_a_dropped_row)
    passed, checks = audit(*flags)
    first = checks["greedy"]["differences"][0]
    assert not passed and first["cause"] == "fault" and first["in_fp32"]["logprob_error"] > 0.01


def test_nothing_to_audit(command, target):
    assert command("audit", "-m", target, "--draft=none")[0] == 2
    status, _, errors = command("audit", "-m", target, "--draft=lookup", *QUICK, "--max-tokens=1")
    assert status == 1 and "nothing was checked" in errors


def test_the_stated_bias_is_seen_and_exact_sampling_is_not_accused():
    random = np.random.default_rng(0)
    rows = [softmax(random.normal(size=12).astype(np.float32) * 2) for _ in range(600)]

    def trial(shift):
        test = BiasTest(random)
        for probabilities in rows:
            moved = random.random() < shift / np.mean([1 - row.max() for row in rows[:50]])
            token = probabilities.argmax() if moved else random.choice(12, p=probabilities)
            test.add(probabilities, np.zeros(12, bool), token)
        return test.result()

    exact = [trial(0) for _ in range(5)]
    assert not any(test["biased"] for test in exact)
    assert sum(trial(exact[0]["detectable_shift"])["biased"] for _ in range(10)) >= 7
