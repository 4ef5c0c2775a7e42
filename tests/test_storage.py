"""A full disk or a kill during a write leaves the earlier file whole."""

import subprocess
import sys
from threading import Timer

import pytest
from support.privacy import is_private

from draftline import DraftlineError, storage
from draftline.storage import replacing, write_text

PRELUDE = """
import os, sys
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
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
try:
    write()
except DraftlineError as error:
    sys.exit(str(error))
"""


def run(program, path):
    command = [sys.executable, "-B", "-c", PRELUDE + program, path]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.posix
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
    os.kill(os.getpid(), 9)
"""
    assert run(program, tmp_path / "file").returncode in (-9, 9)
    assert (tmp_path / "file").read_text() == "earlier"
    assert len(list(tmp_path.glob(".*.partial"))) == 1
    (tmp_path / ".users.partial").touch()
    with replacing(tmp_path / "busy") as busy:
        assert run("storage.write_text(path, 'later')", tmp_path / "other").returncode == 0
        names = {entry.name for entry in tmp_path.iterdir()}
        assert names == {"file", "other", ".users.partial", busy.name}


def test_a_private_file(tmp_path):
    with replacing(tmp_path / "secret") as partial:
        assert is_private(partial)
    assert is_private(tmp_path / "secret")


def test_a_file_that_is_open_for_a_moment_is_replaced(tmp_path):
    write_text(path := tmp_path / "café 字", "earlier")
    (closing := Timer(0.3, path.open().close)).start()
    write_text(path, "later\n字")
    closing.join()
    assert path.read_bytes() == "later\n字".encode()


@pytest.mark.skipif(sys.platform != "win32", reason="other systems replace an open file")
def test_a_file_that_stays_open_is_left_whole(tmp_path):
    write_text(path := tmp_path / "file", "earlier")
    with path.open(), pytest.raises(DraftlineError, match="close what has it open"):
        write_text(path, "later")
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["earlier"]


def test_where_caches_are(monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    usual = {"win32": "Local/draftline/Cache", "darwin": "Library/Caches/draftline"}
    assert storage.cache_path().as_posix().endswith(usual.get(sys.platform, "/.cache/draftline"))
