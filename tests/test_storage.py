"""A full disk or a kill during a write leaves the earlier file whole."""

import subprocess
import sys

import pytest

from draftline.storage import replacing, write_text

PRELUDE = """
import os, resource, signal, sys
from pathlib import Path
from draftline import DraftlineError, storage
path = Path(sys.argv[1])
"""
WRITERS = {
    "report.html": "write = lambda: storage.write_text(path, 'x' * 100_000)",
    "checkpoint.pt": """
import torch
from draftline.training.checkpoint import TrainingState
write = lambda: TrainingState('job', [], 0, weights={'w': torch.zeros(50_000)}).write(path)
""",
    "model.safetensors": """
import torch
from draftline.training.learner import save_head
write = lambda: save_head(path.parent, {}, {'w': torch.zeros(50_000)})
""",
}
FILL = """
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
try:
    write()
except DraftlineError as error:
    sys.exit(str(error))
"""


def run(program, path):
    command = [sys.executable, "-B", "-c", PRELUDE + program, path]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk(name, tmp_path):
    write_text(tmp_path / name, "earlier")
    done = run(WRITERS[name] + FILL, tmp_path / name)
    assert done.returncode == 1 and "make room" in done.stderr and "Traceback" not in done.stderr
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["earlier"]


def test_a_kill(tmp_path):
    write_text(tmp_path / "file", "earlier")
    program = """
with storage.replacing(path) as partial:
    partial.write_text('half')
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert run(program, tmp_path / "file").returncode == -9
    assert (tmp_path / "file").read_text() == "earlier"
    assert len(list(tmp_path.glob(".*.partial"))) == 1
    (tmp_path / ".users.partial").touch()
    with replacing(tmp_path / "busy") as busy:
        assert run("storage.write_text(path, 'later')", tmp_path / "other").returncode == 0
        names = {entry.name for entry in tmp_path.iterdir()}
        assert names == {"file", "other", ".users.partial", busy.name}
