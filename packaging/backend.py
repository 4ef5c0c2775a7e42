"""The build back end: scikit-build-core, with a compiler from PyPI where the machine has none."""

import os
import platform
import shutil
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

TARGETS = {
    ("linux", "x86_64"): "x86_64-linux-gnu.2.28",
    ("linux", "aarch64"): "aarch64-linux-gnu.2.28",
    ("win32", "AMD64"): "x86_64-windows-gnu",
    ("darwin", "arm64"): "aarch64-macos.13.0",
}


def _zig_target() -> str | None:
    """None if the machine's own compiler serves. On Windows none does: MSVC has no GNU assembly or
    vectors, and MinGW's GCC can spill AVX registers to a misaligned stack."""
    if target := os.environ.get("DRAFTLINE_TARGET"):
        return target
    if sys.platform == "win32":
        if sysconfig.get_platform() != "win-amd64":
            sys.exit("on Windows, draftline needs Python for x86-64, which Arm machines also run")
        return TARGETS["win32", "AMD64"]
    if sys.platform == "darwin":  # its c++ is there even when the tools are not
        has_compiler = os.system("/usr/bin/xcode-select -p >/dev/null 2>&1") == 0
    else:
        has_compiler = "CXX" in os.environ or any(map(shutil.which, ("c++", "g++", "clang++")))
    return None if has_compiler else TARGETS.get((sys.platform, platform.machine()))


def _requirements() -> list[str]:
    return ["ziglang~=0.17.1"] if _zig_target() else []


def _choose_compiler() -> None:
    if not (target := _zig_target()):
        return
    os.environ |= {"DRAFTLINE_TARGET": target, "CMAKE_GENERATOR": "Ninja"}
    os.environ["CMAKE_TOOLCHAIN_FILE"] = str(Path(__file__).with_name("zig.cmake").resolve())
    if (package := find_spec("ziglang")) and package.origin:
        zig = Path(package.origin).with_name("zig.exe" if sys.platform == "win32" else "zig")
        os.environ["DRAFTLINE_ZIG"] = str(zig)


def get_requires_for_build_wheel(config_settings: dict[str, str] | None = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _requirements()


def get_requires_for_build_editable(config_settings: dict[str, str] | None = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _requirements()


_choose_compiler()
