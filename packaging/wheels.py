"""Builds an sdist and every system's wheels into dist/. It needs micromamba, for each system's
Python headers. Arguments choose wheels by parts of their tags, as in `cp312-abi3-win`."""

import os
import subprocess
import sys
from pathlib import Path

from backend import TARGETS

ROOT = Path(__file__).resolve().parents[1]
PLATFORMS = {  # a wheel's tag, and conda's name
    ("linux", "x86_64"): ("manylinux_2_28_x86_64", "linux-64"),
    ("linux", "aarch64"): ("manylinux_2_28_aarch64", "linux-aarch64"),
    ("win32", "AMD64"): ("win_amd64", "win-64"),
    ("darwin", "arm64"): ("macosx_13_0_arm64", "osx-arm64"),
}
BUILD = [sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check"]
PYTHONS = {"cp311-cp311": "3.11", "cp312-abi3": "3.12"}


def headers_of(version: str, conda_platform: str) -> Path:
    place = ROOT / "build/pythons" / f"{conda_platform}-{version}"
    if not place.exists():
        options = ["--quiet", "--yes", "--no-deps", "--platform", conda_platform, "--prefix", place]
        package = f"conda-forge::python={version}.*=*_cpython"
        subprocess.run(["micromamba", "create", *options, package], check=True)
    return next(place.glob("include/**/Python.h")).parent


def build_wheel(system: tuple[str, str], python_tag: str) -> None:
    platform_tag, conda_platform = PLATFORMS[system]
    settings = {
        "wheel.tags": f"{python_tag}-{platform_tag}",
        "build-dir": f"build/wheels/{platform_tag}",  # both Pythons share the kernels' objects
        "install.strip": "false",  # the linker has, and this machine's strip knows no other system
        "cmake.define.PYTHON_HEADERS": headers_of(PYTHONS[python_tag], conda_platform),
        "cmake.define.STABLE_ABI": "abi3" in python_tag,
    }
    command = [*BUILD, "--wheel", *(f"-C{key}={value}" for key, value in settings.items())]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | {"DRAFTLINE_TARGET": TARGETS[system], "PATH": path}
    subprocess.run(command, cwd=ROOT, env=environment, check=True)


if __name__ == "__main__":
    subprocess.run([*BUILD, "--sdist"], cwd=ROOT, check=True)
    for system, (platform_tag, _) in PLATFORMS.items():
        for python_tag in PYTHONS:
            if any(part in f"{python_tag}-{platform_tag}" for part in sys.argv[1:] or [""]):
                build_wheel(system, python_tag)
