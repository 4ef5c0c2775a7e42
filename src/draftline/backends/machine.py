"""What this process may use of the machine: cores, memory and GPUs."""

import math
import os
import re
import struct
import subprocess
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from draftline import windows
from draftline.backends.topology import GROUP_SIZE, count_useful, linux_cores, windows_cores

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CPU_ROOT = Path("/sys/devices/system/cpu")
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd", "$SystemRoot/System32/nvcuda.dll")
_FIRST_BUILD_TO_SPAN_GROUPS = 20348  # Server 2022; before it, a process ran in one group of CPUs
_HARD_CAP, _MIN_MAX_RATE = 0x4, 0x10  # flags of a Windows job's CPU rate


def may_have_gpu() -> bool:
    """Whether a driver for CUDA or ROCm is there, which saves importing PyTorch to ask."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(os.path.exists(os.path.expandvars(path)) for path in _GPU_DRIVERS)


def default_threads() -> int:
    """One for each useful core that the affinity mask and the CPU quota allow."""
    if sys.platform == "darwin":
        threads = _mac_threads()
    elif sys.platform == "win32":
        spans_groups = sys.getwindowsversion().build >= _FIRST_BUILD_TO_SPAN_GROUPS
        records, rate = windows.processor_records(), windows.job_cpu_rate()
        threads = _windows_threads(records, psutil.Process().cpu_affinity(), spans_groups, rate)
    else:
        threads = _linux_threads(os.sched_getaffinity(0))
    return threads or psutil.cpu_count(logical=False) or 1


def free_memory() -> int:
    """Bytes that can be taken without swapping or passing a cgroup's limit."""
    limits = [int(psutil.virtual_memory().available)]
    for group in _cgroups("memory"):
        with suppress(ValueError, OSError):  # raised where there is no limit
            (limit,) = _numbers(group, "memory.max", "memory.limit_in_bytes")
            stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            limits.append(limit - int(stat.get("anon") or stat.get("total_rss") or 0))
    return max(min(limits), 0)


def _linux_threads(allowed: Collection[int]) -> int:
    limits = [count_useful(linux_cores(_CPU_ROOT, allowed), allowed)]
    for group in _cgroups("cpu"):
        with suppress(ValueError):  # raised where there is no quota
            quota, period = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
            limits.append(math.ceil(quota / period))
    return min(limits)


def _windows_threads(
    records: bytes, affinity: Collection[int], spans_groups: bool, job_rate: bytes
) -> int:
    """`affinity` describes one group. A job's rate is in ten-thousandths of all the CPUs."""
    cores = windows_cores(records)
    cpus = {cpu for core in cores for cpu in core.cpus}
    is_unrestricted = all(cpu in affinity for cpu in cpus if cpu < GROUP_SIZE)
    threads = count_useful(cores, cpus if spans_groups and is_unrestricted else affinity)
    flags, hard_cap, range_cap = struct.unpack("<IHH", job_rate)
    cap = hard_cap if flags & _HARD_CAP else range_cap if flags & _MIN_MAX_RATE else 10_000
    return min(threads, math.ceil(len(cpus) * cap / 10_000))


def _mac_threads() -> int:
    """Counts the cores of every level but "Efficiency", which macOS keeps for background work."""
    with suppress(OSError, subprocess.SubprocessError):
        return _count_mac_cores(subprocess.check_output(["/usr/sbin/sysctl", "hw"], text=True))
    return 0


def _count_mac_cores(listing: str) -> int:
    levels = re.findall(r"(?m)^hw\.(perflevel\d+)\.physicalcpu: (\d+)$", listing)
    return sum(int(cores) for level, cores in levels if f"{level}.name: Efficiency" not in listing)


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
