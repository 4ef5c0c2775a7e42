"""Files of each stored format, as the release that first wrote them did, still open whole.

`record.py stored` wrote `stored-v1/` at 1a3338b. Its files never change: a new version of a format
gets new files beside them.
"""

import io
import json
import logging
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState
from support.shapes import key_paths

from draftline import LLM

STORED = Path(__file__).with_name("stored-v1")
BATCH = "batch prompts.txt -o results.jsonl -m target --raw --max-tokens 4 --seed 1 --temperature 1"
TRAIN = "-m target --prompts prompts.txt --data data --raw --max-tokens 12 --threads 1 --device cpu"
MEASURED = "-m target --prompts prompts.txt --limit 4 --raw --max-tokens 8 --threads 1 --json"
REPORTS = {
    "generate": "generate ab -m target --raw --max-tokens 3 --logprobs 1 --json",
    "bench": f"bench {MEASURED} --sweep --report report.html",
    "bench-load": f"bench {MEASURED} --concurrency 2",
    "advise": f"advise {MEASURED} --candidate lookup --search-minutes 0",
    "audit": f"audit {MEASURED} --draft target --samples 20",
}
HEADS = ("eagle3", "medusa")


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """Results are tied to the model's name, so commands run beside it."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "stored/cache"))
    return json.loads(Path("expected.json").read_text())


def files_in(folder):
    paths = filter(Path.is_file, Path(folder).rglob("*"))
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def accepted_tokens(head):
    llm = LLM("target", draft=head, draft_tokens=2, draft_weights="f32")
    results = llm.generate_batch(list("abcdefgh"), max_tokens=12)
    return sum(result.stats.accepted_tokens for result in results)


def held_out_acceptance(log):
    return float(re.search(r"held-out .* at step \d+: ([\d.]+)%", log)[1])


def test_batch_results_are_resumed(command):
    before = Path("results.jsonl").read_text()
    Path("prompts.txt").write_text(Path("prompts.txt").read_text() + "\nnew")
    assert command(*BATCH.split())[0] == 0
    *old, new = Path("results.jsonl").read_text().splitlines()
    assert old == before.splitlines()
    assert key_paths(json.loads(old[0])) <= key_paths(json.loads(new))


@pytest.mark.parametrize("head", HEADS)
def test_heads_draft_as_well_as_they_did(head, stored):
    assert accepted_tokens(head) == pytest.approx(stored[head]["accepted_tokens"], abs=1)


@pytest.mark.parametrize("head", HEADS)
def test_training_goes_on_with_its_checkpoint_answers_and_states(head, stored, command, caplog):
    data, threads = files_in("data"), torch.get_num_threads()
    try:
        with caplog.at_level(logging.INFO):
            arguments = ["train", head, "--out", f"{head}-stopped", *TRAIN.split()]
            assert command(*arguments, "--epochs", 32)[0] == 0
    finally:
        torch.set_num_threads(threads)
        AcceleratorState._reset_state(reset_partial_state=True)
    assert f"at step {stored[head]['steps']}:" in caplog.text
    assert held_out_acceptance(caplog.text) == pytest.approx(stored[head]["held_out"], abs=6)
    assert accepted_tokens(f"{head}-stopped") > 0.8 * stored[head]["accepted_tokens"]
    assert files_in("data") == data


def test_a_search_for_blocks_to_skip_is_not_made_again():
    """This target's logits have ties, which NumPy's AVX-512 sort puts in another order than the
    sort that named the stored file."""
    cache, program = files_in("cache"), "import draftline; draftline.LLM('target', draft='skip')"
    features = {"NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR"}
    subprocess.run([sys.executable, "-c", program], env=os.environ | features, check=True)
    assert files_in("cache") == cache


def test_a_memory_file_still_drafts(tmp_path):
    memory = shutil.copy(STORED.with_name("memory-v1.npz"), tmp_path)
    taught, cold = (
        LLM("target", draft="learned", draft_tokens=3, memory=file).generate("abc", max_tokens=13)
        for file in (memory, None)
    )
    assert taught == cold and taught.stats.target_passes < cold.stats.target_passes / 2


def test_a_saved_chat_loads_whole(command, monkeypatch):
    saved = STORED.with_name("chat-v1.json")
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"/load {saved}\n/save again.json\n"))
    assert command("chat", "target")[0] == 0
    old, new = (json.loads(file.read_text())["messages"] for file in (saved, Path("again.json")))
    assert new == old and len(old) == 5


@pytest.mark.parametrize("name", REPORTS)
def test_reports_keep_their_version_and_every_key(name, command):
    released = json.loads(Path(f"{name}.json").read_text())
    status, output, _ = command(*REPORTS[name].split())
    assert status == 0 and json.loads(output)["format_version"] == released["format_version"]
    assert key_paths(released) - key_paths(json.loads(output)) == set()
