import json
import shlex
import shutil

import huggingface_hub
import pytest
from support import heads
from support.tiny import EOS, write_model, write_tokenizer

from draftline import LLM
from draftline.bench.pass_costs import PassTimer, PassTimes
from draftline.bench.replay import Replay, record
from draftline.engine.results import total
from draftline.spec_decode.planner.policy import FixedTree

QUICK = ["--limit=2", "--max-tokens=40", "--threads=1", f"--logit-bias={EOS}=-100"]


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    (tmp_path / "hub").mkdir()
    scan = huggingface_hub.scan_cache_dir
    monkeypatch.setattr(huggingface_hub, "scan_cache_dir", lambda _=None: scan(tmp_path / "hub"))
    return tmp_path / "hub"


@pytest.fixture
def costs(monkeypatch):
    """Passes so slow that real time counts for nothing beside them."""

    def price(of_rows):
        times = PassTimes({rows: 100 * of_rows(rows) for rows in range(1, 33)}, 0)
        monkeypatch.setattr(PassTimer, "measure", lambda *_, **__: times)

    return price


@pytest.mark.parametrize("method", ["model", "lookup", "exit:6", "eagle3", "medusa"])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "seed": 2}])
def test_a_replay_drafts_as_the_real_run_does(method, sampling, tmp_path):
    named = (
        write_model(tmp_path / "d", num_hidden_layers=8, blur=0.02) if method == "model" else method
    )
    if hasattr(heads, method):
        getattr(heads, method)(named := tmp_path / "head")
    llm = LLM(write_model(tmp_path / "t", num_hidden_layers=8), draft=named, tree_nodes=12)
    prompts, drafters = ["abc abc abc ab", "hello there"], llm._runtime.engine.drafters
    options = {"max_tokens": 40, "logit_bias": {EOS: -100}} | sampling
    real = total([llm.generate(prompt, **options).stats for prompt in prompts])
    recordings = record(llm._runtime, prompts, options, drafters, lambda: None)
    replay = Replay(llm._runtime, recordings, options, PassTimes({1: 100, 32: 100}, 0))
    outcome = replay.run(drafters, FixedTree(12))
    replayed = outcome.stats
    assert outcome.rate(PassTimes({1: 50, 32: 50}, 0)) == pytest.approx(
        real.tokens_per_pass / 50, rel=0.01
    )
    assert real.drafted_tokens == replayed.drafted_tokens > 0
    assert real.accepted_by_position == replayed.accepted_by_position
    assert replayed.decode_seconds == pytest.approx(100 * real.target_passes, rel=0.01)


def test_it_ranks_explains_and_gives_flags_that_work(command, target, tmp_path, costs, hub_cache):
    costs(lambda rows: 1 + rows / 100)
    good = write_model(tmp_path / "good draft", blur=0.01)
    write_tokenizer(foreign := write_model(tmp_path / "foreign", seed=3), reverse=True)
    heads.medusa(tmp_path / "head")
    other = write_model(tmp_path / "other", hidden_size=48)
    heads.eagle1(tmp_path / "unfit")
    (tmp_path / "unfit/config.json").write_text(
        json.dumps(heads.LAYER | {"hidden_size": 48, "head_dim": 12})
    )
    repo = hub_cache / "models--someone--small"
    shutil.copytree(other, repo / "snapshots/abc")
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text("abc")

    given = [good, foreign, tmp_path / "head", tmp_path / "unfit", tmp_path / "missing/model/x"]
    (tmp_path / "prompts").write_text("one\ntwo")
    flags = ["advise", "-m", target, *QUICK, "--raw", "--prompts", tmp_path / "prompts"]
    flags += ["--draft-weights=int8", *(f"--candidate={name}" for name in given)]
    status, output, errors = command(*flags, "--json")
    advice = json.loads(output)
    rows = {
        candidate["drafts"][0]: candidate
        for candidate in advice["candidates"]
        if len(candidate["drafts"]) == 1
    }
    assert status == 0 and "replaying" in errors and advice["format_version"] == 1
    built_in = {"lookup", "learned", "skip", "self:int4"}
    assert rows.keys() == {*map(str, given), *built_in, "someone/small"}
    assert advice["drafts"][0] == str(good) and advice["speedup"] > 2
    assert rows[str(good)]["acceptance"] > 0.8 and rows[str(good)]["extra_bytes"] > 0
    assert "hidden size of 48" in rows[str(given[3])]["note"]
    assert [name for name, row in rows.items() if not row["compatible"]] == [*map(str, given[3:])]
    assert all(
        phrase in " ".join(advice["warnings"]) for phrase in ("another family", "large for a")
    )

    status, output, _ = command(*flags, "--search-minutes=0")
    assert status == 0 and "not compatible" in output and "self:int4" not in output
    assert (
        command("generate", "hi", "--max-tokens=3", *shlex.split(output.splitlines()[-1]))[0] == 0
    )


def test_it_says_when_nothing_helps(command, target, costs):
    costs(lambda rows: rows * 1.5 - 0.5)
    status, output, _ = command("advise", "-m", target, *QUICK, "--temperature=1")
    assert status == 0 and "will not help" in output and output.endswith("--draft none\n")


def test_it_warns_of_a_cheap_target(command, target, monkeypatch):
    monkeypatch.setattr(PassTimer, "measure", lambda *_, **__: PassTimes({1: 0.002, 32: 0.02}, 0))
    assert "already cheap, at 2.0 ms" in command("advise", "-m", target, *QUICK)[1]
