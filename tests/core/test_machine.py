"""Container limits, read from made-up cgroup folders."""

from types import SimpleNamespace

import psutil
import pytest

from rlbuffers.core import machine

V1, V2 = "4:cpu,cpuacct:/pod/job\n3:memory:/pod/job\n1:name=systemd:/\n", "0::/pod/job\n"


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "allowed_cpus", lambda: list(range(16)))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10_000))

    def make(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return make


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("", {}, 16),
        (V2, {"pod/job/cpu.max": "max 100000"}, 16),
        (V2, {"pod/job/cpu.max": "800000 100000", "pod/cpu.max": "250000 100000"}, 3),
        (V2, {"cpu.max": "10000 100000"}, 1),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        (V1, {"cpu/pod/job/cpu.cfs_quota_us": "200000", "cpu/pod/job/cpu.cfs_period_us": "50000"}, 4),
    ],
)
def test_cores(cgroup, membership, files, cores):
    cgroup(membership, files)
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        (V2, {"memory.max": "max", "memory.current": "5"}, 10_000),
        (
            V2,
            {"pod/memory.max": "900", "pod/memory.current": "500", "pod/memory.stat": "anon 9\ninactive_file 50"},
            450,
        ),
        (V2, {"memory.max": "900", "memory.current": "950"}, 0),
        (V1, {"memory/memory.limit_in_bytes": str(2**63 - 4096), "memory/memory.usage_in_bytes": "5"}, 10_000),
        (
            V1,
            {
                "memory/memory.limit_in_bytes": "900",
                "memory/memory.usage_in_bytes": "500",
                "memory/memory.stat": "active_file 1\ntotal_active_file 30",
            },
            430,
        ),
    ],
)
def test_memory(cgroup, membership, files, free):
    cgroup(membership, files)
    assert machine.available_memory() == free
