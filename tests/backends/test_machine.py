"""Threads and memory follow the machine. The layouts are those published for each processor."""

import struct
import sys

import psutil
import pytest

from draftline.backends import machine, topology


def cores(first, count, siblings=1, *, stride=1, has_l3=True, capacity=None):
    """SMT siblings are neighbours, or else `stride` apart."""
    starts = [first + core * (siblings if stride == 1 else 1) for core in range(count)]
    return [([at + i * stride for i in range(siblings)], has_l3, capacity) for at in starts]


LAYOUTS = {
    "Ryzen 7 7700X": (8, cores(0, 8, 2, stride=8)),
    "Core i9-13900K": (24, cores(0, 8, 2) + cores(16, 16)),
    "Core Ultra 7 155H": (
        14,
        cores(0, 1, 2) + cores(2, 8) + cores(10, 5, 2) + cores(20, 2, has_l3=False),
    ),
    "Core Ultra 7 258V": (4, cores(0, 4) + cores(4, 4, has_l3=False)),
    "Pentium Silver N5000": (4, cores(0, 4, has_l3=False)),
    "EPYC 9654": (96, cores(0, 96, 2)),
    "RK3588": (4, cores(0, 4, capacity=414) + cores(4, 4, capacity=1024)),
}


@pytest.fixture
def linux(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CPU_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)

    def threads(name, allowed=None):
        layout = LAYOUTS[name][1]
        for cpus, has_l3, capacity in layout:
            files = {"topology/thread_siblings_list": ",".join(map(str, cpus))}
            files |= {"cache/index3/level": has_l3 and 3, "cpu_capacity": capacity}
            for path, value in ((tmp_path / f"cpu{c}/{f}", files[f]) for c in cpus for f in files):
                if value:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_text(f"{value}\n")
        return machine._linux_threads(allowed or [cpu for core in layout for cpu in core[0]])

    return threads


def windows(name, affinity=range(64), spans_groups=True, rate=(0, 0, 0)):
    def record(kind, body, cpus):
        mask = struct.pack("<QH6x", sum(1 << cpu % 64 for cpu in cpus), cpus[0] // 64)
        return struct.pack("<II", kind, 8 + len(body) + len(mask)) + body + mask

    records = record(3, bytes(24), [0])  # a package
    for cpus, has_l3, _ in LAYOUTS[name][1]:
        records += record(0, struct.pack("<22xH", 1), cpus)
        for level in range(1, 3 + has_l3):
            records += record(2, struct.pack("<B29xH", level, 1), cpus)
    return machine._windows_threads(records, affinity, spans_groups, struct.pack("<IHH", *rate))


@pytest.mark.parametrize("name", LAYOUTS)
def test_one_thread_for_each_useful_core(name, linux):
    assert linux(name) == LAYOUTS[name][0]
    assert name == "RK3588" or windows(name) == LAYOUTS[name][0]


@pytest.mark.parametrize(
    ("name", "allowed", "threads"),
    [
        ("Ryzen 7 7700X", {0, 8, 1, 9}, 2),
        ("Ryzen 7 7700X", {0, 1, 2}, 3),
        ("Core Ultra 7 258V", {3, 4, 5}, 1),
        ("Core Ultra 7 258V", {4, 5, 6}, 3),
        ("EPYC 9654", range(32), 16),
    ],
)
def test_an_affinity_mask(name, allowed, threads, linux):
    assert linux(name, allowed) == windows(name, allowed) == threads


def test_cpus_whose_topology_is_hidden_are_cores(tmp_path):
    assert topology.count_useful(topology.linux_cores(tmp_path, range(3)), range(3)) == 3


def test_windows_10_runs_a_process_in_one_group():
    assert windows("EPYC 9654", spans_groups=False) == 32


@pytest.mark.parametrize(
    ("rate", "threads"), [((0x5, 2500, 0), 4), ((0x11, 100, 1000), 2), ((0x3, 5, 0), 8)]
)
def test_a_windows_job_caps_the_threads_and_a_weight_does_not(rate, threads):
    assert windows("Ryzen 7 7700X", rate=rate) == threads


@pytest.mark.parametrize(
    ("levels", "threads"),
    [({"Performance": 10, "Efficiency": 4}, 10), ({"Super": 6, "Performance": 12}, 18), ({}, 0)],
)
def test_a_mac_leaves_out_its_efficiency_cores(levels, threads):
    listing = "hw.physicalcpu: 99\n" + "".join(
        f"hw.perflevel{at}.physicalcpu: {count}\nhw.perflevel{at}.physicalcpu_max: {count}\n"
        f"hw.perflevel{at}.name: {name}\n"
        for at, (name, count) in enumerate(levels.items())
    )
    assert machine._count_mac_cores(listing) == threads


def test_cgroup_limits(tmp_path, linux):
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 3000\n")
    for name, text in {"cpu.max": "max 100000", "memory.max": "max"}.items():
        (tmp_path / name).write_text(text)
    assert machine.free_memory() > 10**6 and linux("EPYC 9654") == 96
    for name, text in {"cpu.max": "250000 100000", "memory.max": "5000"}.items():
        (tmp_path / name).write_text(text)
    assert (machine.free_memory(), linux("EPYC 9654")) == (4000, 3)


def test_this_machine():
    assert 1 <= machine.default_threads() <= psutil.cpu_count()
    if sys.platform == "win32":
        found = topology.windows_cores(machine.windows.processor_records())
        assert sum(len(core.cpus) for core in found) == psutil.cpu_count()
