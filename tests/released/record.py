"""Records what these tests compare with. Its argument is `logits` or `stored`."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from support.tiny import write_model

from draftline import LLM
from draftline.backends.native import _kernels

# Stops a run after its checkpoint for step 150, as a kill would.
STOPPED_TRAINING = """
import sys
from draftline.cli.main import main
from draftline.training.loop import Loop

def step(self, shared, optimiser, batch, step=Loop._step):
    if self.checkpoint.batches == 150:
        self._save(optimiser)
        self._evaluate("at step 150")
        raise KeyboardInterrupt
    return step(self, shared, optimiser, batch)

Loop._step = step
main()
"""


def logits(scratch):
    from test_logits import HASHES, MODELS, arithmetic_of, hashes_of, write_checkpoint

    recorded = json.loads(HASHES.read_text())
    for instruction_set in _kernels.instruction_sets():
        os.environ["DRAFTLINE_KERNELS"] = instruction_set
        for case in MODELS:
            write_checkpoint(case, scratch / case)
        recorded[arithmetic_of(instruction_set)] = {
            case: hashes_of(scratch / case) for case in MODELS
        }
    HASHES.write_text(json.dumps(recorded, indent=1) + "\n")


def write_target(folder):
    """It goes through the letters from a to h in a fixed order, which a head can learn."""
    sizes = {"hidden_size": 12, "intermediate_size": 8, "num_attention_heads": 2}
    tensors = load_file(write_model(folder, num_hidden_layers=4, **sizes) / "model.safetensors")
    for name in tensors:
        tensors[name] *= 0.03 if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
    order = 64 + np.random.default_rng(0).permutation(8)
    tensors["model.embed_tokens.weight"][order] = np.eye(8, 12)
    tensors["lm_head.weight"][:] = 0
    tensors["lm_head.weight"][np.roll(order, -1)] = 3 * np.eye(8, 12)
    half = {name: tensor.astype(np.float16) for name, tensor in tensors.items()}
    save_file(half, folder / "model.safetensors")


def stored(_):
    import test_stored as tests

    def run(line, program=("-m", "draftline")):
        arguments = [sys.executable, *program, *line.split()]
        return subprocess.run(arguments, capture_output=True, text=True)

    tests.STORED.mkdir()
    os.chdir(tests.STORED)
    os.environ["XDG_CACHE_HOME"] = str(tests.STORED / "cache")
    write_target(Path("target"))
    Path("prompts.txt").write_text("\n".join(f"{letter}{letter}" for letter in "abcdefgh"))
    LLM("target", draft="skip")
    run(tests.BATCH).check_returncode()
    for name, line in tests.REPORTS.items():
        Path(f"{name}.json").write_text(run(line).stdout)
    Path("report.html").unlink()
    expected = {}
    for head in tests.HEADS:
        training = f"train {head} {tests.TRAIN} --epochs 32 --out {head}"
        run(training).check_returncode()
        log = run(f"{training}-stopped", ("-c", STOPPED_TRAINING)).stderr.splitlines()[-1]
        expected[head] = {
            "accepted_tokens": tests.accepted_tokens(head),
            "steps": 150,
            "held_out": tests.held_out_acceptance(log),
        }
    Path("expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        {"logits": logits, "stored": stored}[sys.argv[1]](Path(folder))
