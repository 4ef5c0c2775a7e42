"""What this process may use of the machine: cores, memory and GPUs."""

import math
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CPU_ROOT = Path("/sys/devices/system/cpu")


def may_have_gpu() -> bool:
    """Whether a driver for CUDA or ROCm is there, which saves importing PyTorch to ask."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")))


def default_threads() -> int:
    """One for each physical core that the affinity mask and the cgroup quota allow."""
    if sys.platform == "darwin":
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            performance_cores = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
            return int(subprocess.check_output(performance_cores, stderr=subprocess.DEVNULL))
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len({_core_of(cpu) for cpu in os.sched_getaffinity(0)}))
    for group in _cgroups("cpu"):
        with suppress(ValueError):  # raised where there is no quota
            quota, period = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
            limits.append(math.ceil(quota / period))
    return min(limits)


def free_memory() -> int:
    """Bytes that can be taken without swapping or passing a cgroup's limit."""
    limits = [int(psutil.virtual_memory().available)]
    for group in _cgroups("memory"):
        with suppress(ValueError, OSError):  # raised where there is no limit
            (limit,) = _numbers(group, "memory.max", "memory.limit_in_bytes")
            stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            limits.append(limit - int(stat.get("anon") or stat.get("total_rss") or 0))
    return max(min(limits), 0)


def _core_of(cpu: int) -> str:
    """The same for SMT siblings. Where the topology is hidden, each CPU counts as a core."""
    try:
        return (_CPU_ROOT / f"cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)


def _cgroups(controller: str) -> list[Path]:
    """This process's cgroup and those above it, in either version of the hierarchy."""
    groups = [_CGROUP_ROOT, _CGROUP_ROOT / controller]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(name.lstrip("/"))
                groups += [_CGROUP_ROOT / controllers / path for path in (own, *own.parents)]
    return groups


def _numbers(group: Path, *names: str) -> list[int]:
    """The positive numbers in whichever of the files exist."""
    words: list[str] = []
    for name in names:
        with suppress(OSError):
            words += (group / name).read_text().split()
    return [int(word) for word in words if word.isdigit() and int(word)]
