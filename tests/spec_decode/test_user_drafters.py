"""A user's drafter. Its nonsense or an exception never changes the output."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support.simulation import with_free_drafts
from support.tiny import VOCAB, load

from draftline import LLM, Pick, UsageError
from draftline.backends.model import SequenceInput
from draftline.spec_decode.base import BaseDrafter, BaseSession, Cost

NAN, INF = float("nan"), float("inf")
NONSENSE = [
    None,
    7,
    "text",
    {"a": 1},
    [1, 2, 3],
    [Pick(-1), Pick(VOCAB), Pick(10**30)],
    [Pick(1, NAN), Pick(2, INF), Pick(3, -1), Pick(2, 5)],
    [Pick(1.5)],
    [Pick(token, 1) for token in range(VOCAB)],
    np.full(VOCAB, NAN),
    np.full(VOCAB, -INF),
    np.array([INF, 0]),
    np.array([3e38, -3e38], np.float32),
    np.array([0, -3e38, -INF], np.float32),
    np.zeros(0),
    np.zeros((2, VOCAB)),
    np.arange(3 * VOCAB),
]


class Constant:
    def __init__(self, proposal=(), fails_in=None):
        self.proposal, self.fails_in = proposal, fails_in

    def maybe_fail(self, place):
        if place == self.fails_in:
            raise RuntimeError("broken")

    def start(self, context):
        self.maybe_fail("start")
        return self

    def propose(self, paths):
        self.maybe_fail("propose")
        return [self.proposal] * (len(paths) + (self.fails_in == "count"))

    def commit(self, tokens):
        self.maybe_fail("commit")

    def close(self):
        self.maybe_fail("close")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("proposal", NONSENSE, ids=range(len(NONSENSE)))
@pytest.mark.parametrize("policy", [{}, {"draft_tokens": 3}, {"tree_nodes": 6}], ids=str)
def test_nonsense(target, plain, proposal, policy):
    llm = LLM(target, draft=Constant(proposal), **policy)
    for options in ({}, {"temperature": 0.5, "seed": 2, "top_p": 0.9, "repetition_penalty": 2}):
        options["max_tokens"] = 20
        assert llm.generate("abc", **options) == plain.generate("abc", **options)
    llm = LLM(target, draft=Constant(proposal), verifier="rejection", **policy)
    greedy = plain.generate("abc", max_tokens=20)
    assert llm.generate("abc", max_tokens=20, temperature=1, top_k=1) == greedy


@pytest.mark.parametrize("place", ["start", "propose", "count", "commit", "close"])
def test_a_failure_is_reported_once_and_the_others_go_on(target, plain, place, caplog):
    llm = LLM(target, draft=[Constant(fails_in=place), target], draft_weights="f32", draft_tokens=2)
    result = llm.generate("abc", max_tokens=20)
    assert result == plain.generate("abc", max_tokens=20)
    assert result.stats.acceptance == 1
    assert caplog.text.count("the drafter Constant failed") == 1


class Watcher(Constant):
    hidden_layers = (1, -1)

    def start(self, context):
        self.context, self.tokens, self.seen = context, list(context.prompt), []
        return self

    def commit(self, tokens):
        self.tokens += tokens
        self.seen = [self.context.hidden_states(layer).copy() for layer in self.hidden_layers]


def test_hidden_states_follow_the_accepted_path_and_survive_a_prefix_hit(target, draft):
    watcher, model = Watcher(), load(target)
    llm = LLM(target, draft=[watcher, draft], tree_nodes=8)
    for prompt in ("x" * 138, "x" * 128 + "yz"):
        result = llm.generate(prompt, max_tokens=30)
        (output,) = model.forward(
            [SequenceInput.chain(model.new_cache(), watcher.tokens[:-1])], [1, 2]
        )
        np.testing.assert_array_equal(watcher.seen, output.hidden)
    assert result.stats.cached_tokens == 128
    assert result.stats.accepted_tokens


def test_a_layer_that_the_target_lacks(target):
    watcher = Watcher()
    watcher.hidden_layers = [3]
    with pytest.raises(UsageError, match="from 0 to 2"):
        LLM(target, draft=watcher)


class Batched(BaseDrafter, BaseSession):
    name = "batched"

    def __init__(self):
        self.batch_sizes = []

    def cost(self, target):
        return Cost(is_shared=True)

    def start(self, context):
        return self

    def propose_for(self, queries):
        self.batch_sizes.append(len(queries))
        raise RuntimeError("broken")

    def propose(self, nodes):
        raise AssertionError


def test_a_drafter_written_on_the_base_is_batched_and_guarded(target, plain, caplog):
    drafter, prompts = Batched(), ["a", "b"]
    results = with_free_drafts(LLM(target, draft=drafter)).generate_batch(prompts, max_tokens=20)
    assert results == plain.generate_batch(prompts, max_tokens=20)
    assert drafter.batch_sizes == [2]
    assert caplog.text.count("the drafter batched failed") == 2


class Speller:
    def __init__(self, text, *, confidence):
        self.text, self.confidence = text, confidence

    def start(self, context):
        assert context.tokenizer.decode(context.prompt) == "abc"
        self.tokens = context.tokenizer.encode(self.text)
        return self

    def propose(self, paths):
        return [[Pick(self.tokens[len(path)], self.confidence)] for path in paths]

    def commit(self, tokens):
        pass


def test_a_drafter_gets_a_tokenizer_and_arguments_from_the_command_line(
    command, target, monkeypatch
):
    monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(Speller=Speller))
    flags = ["-m", target, "--raw", "--json", "--max-tokens=9", "--draft-tokens=3"]
    flags += [f"--logit-bias={ord('/') - 33}=100", "abc"]
    _, output, _ = command("generate", "--draft", "mine:Speller('///', confidence=.9)", *flags)
    assert json.loads(output)["stats"]["acceptance"] == 1
    for arguments, cause in [
        ("(text)", "Python literals"),
        ("(1)(2)", "Python literals"),
        ("", "text"),
    ]:
        status, _, errors = command("generate", "--draft", f"mine:Speller{arguments}", *flags)
        assert status and cause in " ".join(errors.split())
