import sys

import huggingface_hub.constants
import pytest
from hypothesis import settings
from support.tiny import write_model

from draftline import LLM
from draftline.backends import machine
from draftline.backends.native import _kernels
from draftline.cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if sys.platform == "win32" and item.get_closest_marker("posix"):
        pytest.skip("it needs POSIX")


@pytest.fixture(scope="session", autouse=True)
def no_gpu_unless_asked_for():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "may_have_gpu", lambda: False)
        yield


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def smollm():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def draft(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("draft"), blur=0.08)


@pytest.fixture(scope="session")
def plain(target):
    return LLM(target, draft=None)


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line in this process. Gives its status, its output and its errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["draftline", *map(str, arguments)])
        capsys.readouterr()
        return main(), *capsys.readouterr()

    return run


@pytest.fixture
def folder(tmp_path):
    """A checkpoint that the test may spoil."""
    return write_model(tmp_path / "model")


@pytest.fixture(params=_kernels.instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("DRAFTLINE_KERNELS", request.param)
    return request.param
