"""Which of a processor's cores are worth a thread, from each system's account of them."""

import struct
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

_CORE_RECORD, _CACHE_RECORD = 0, 2
GROUP_SIZE = 64
"""Windows numbers its CPUs within groups of at most this many."""


class Core(NamedTuple):
    cpus: frozenset[int]
    """Its SMT siblings."""
    has_l3: bool
    capacity: int = 1
    """Its speed beside the other cores', where the system says."""


def count_useful(cores: Sequence[Core], allowed: Collection[int]) -> int:
    """Efficiency cores count, since the pool gives a slow thread less work. Two kinds do not:
    Intel's low-power ones, which are cut off from the L3 cache, and Arm's little ones."""
    cores = [core for core in cores if not core.cpus.isdisjoint(allowed)]
    cores = [core for core in cores if core.has_l3] or cores
    fastest = max((core.capacity for core in cores), default=0)
    return sum(2 * core.capacity >= fastest for core in cores)


def linux_cores(root: Path, cpus: Collection[int]) -> list[Core]:
    """Reads sysfs. Where the topology is hidden, each CPU is a core."""

    def read(cpu: int, name: str) -> str:
        try:
            return (root / f"cpu{cpu}" / name).read_text().strip()
        except OSError:
            return ""

    siblings: dict[object, list[int]] = {}
    for cpu in cpus:
        siblings.setdefault(read(cpu, "topology/thread_siblings_list") or cpu, []).append(cpu)
    return [
        Core(
            frozenset(members),
            has_l3=read(members[0], "cache/index3/level") == "3",
            capacity=int(read(members[0], "cpu_capacity") or 1),
        )
        for members in siblings.values()
    ]


def windows_cores(records: bytes) -> list[Core]:
    """Parses the result of GetLogicalProcessorInformationEx. The offsets are those of winnt.h."""
    cores, with_l3, start = [], set[int](), 0
    while start < len(records):
        kind, size = struct.unpack_from("<II", records, start)
        record, start = records[start : start + size], start + size
        if kind == _CORE_RECORD:
            cores.append(frozenset(_cpus_in(record[32:])))
        elif kind == _CACHE_RECORD and record[8] == 3:
            with_l3.update(_cpus_in(record[40:]))
    return [Core(cpus, has_l3=cpus <= with_l3) for cpus in cores]


def _cpus_in(affinities: bytes) -> Iterator[int]:
    for mask, group in struct.iter_unpack("<QH6x", affinities):
        yield from (group * GROUP_SIZE + bit for bit in range(GROUP_SIZE) if mask >> bit & 1)
