"""What a saved result says about where it was measured."""

import platform
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

_PACKAGES = ("draftline", "numpy", "tokenizers", "huggingface_hub")


def record() -> dict[str, Any]:
    return {"versions": versions(), "hardware": hardware()}


def versions() -> dict[str, str]:
    names = [*_PACKAGES, *(name for name in ("torch", "transformers") if name in sys.modules)]
    return {"python": platform.python_version()} | {name: version(name) for name in names}


def hardware() -> dict[str, Any]:
    cuda = sys.modules.get("torch.cuda")
    gpus = range(cuda.device_count() if cuda and cuda.is_initialized() else 0)
    return {
        "gpus": [cuda.get_device_name(index) for index in gpus if cuda],
        "processor": _processor(),
        "logical_cores": psutil.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "system": platform.platform(),
    }


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
