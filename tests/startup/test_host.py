from types import SimpleNamespace

import psutil
import pytest

from microengine.startup import host
from serving import serving

MIB = 2**20


def machine(root, groups, files):
    """Fills `root` with a process's list of cgroups, and with those cgroups' files."""
    for name, content in {"../../../proc/self/cgroup": groups, **files}.items():
        path = (root / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
    return root


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": 90 * MIB, "memory.current": 40 * MIB}),
        (
            "0::/pod/app",
            {
                "pod/app/memory.max": "max",
                "pod/app/memory.current": MIB,
                "pod/memory.max": 60 * MIB,
                "pod/memory.current": 30 * MIB,
                "pod/memory.stat": f"anon 5\ninactive_file {15 * MIB}\nactive_file {5 * MIB}",
            },
        ),
        (
            "4:memory:/docker/1\n0::/",
            {"memory/memory.limit_in_bytes": 70 * MIB, "memory/memory.usage_in_bytes": 20 * MIB},
        ),
    ],
)
def test_cgroup_memory_limits(tmp_path, groups, files):
    assert host.available_memory(machine(tmp_path, groups, files)) == 50 * MIB


def test_no_cgroup_means_the_machines_memory(tmp_path):
    available = psutil.virtual_memory().available
    assert host.available_memory(tmp_path) == pytest.approx(available, rel=0.1)


@pytest.mark.parametrize(
    ("groups", "files", "allowed", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16, 8),
        ("0::/", {"cpu.max": "max 100000"}, 3, 3),
        ("0::/a", {"a/cpu.max": "250000 100000"}, 16, 2),
        ("0::/a", {"cpu.max": "50000 100000"}, 16, 1),
        (
            "1:cpu,cpuacct:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": 400000, "cpu,cpuacct/cpu.cfs_period_us": 100000},
            16,
            4,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 16, 8),
    ],
)
def test_cores_follow_affinity_and_quota(tmp_path, monkeypatch, groups, files, allowed, cores):
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: range(allowed), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    assert host.usable_cores(machine(tmp_path, groups, files)) == cores


def test_threads_and_request_memory_follow_a_container(tmp_path, monkeypatch, tiny):
    root = machine(tmp_path, "0::/", {"cpu.max": "800000 100000", "memory.max": 32 << 30})
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: range(192), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 192)
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: SimpleNamespace(total=1 << 40, available=1 << 39)
    )
    for function in (host.usable_cores, host.total_memory):
        monkeypatch.setattr(function, "__defaults__", (root,))
    with serving(tiny(), {"num_threads": 1, "max_model_len": 2048}) as server:
        sizes = server.internals.threads.sizes
        assert (sizes["masks"], sizes["slow-masks"]) == (8, 2)
        costly = {"prompt": [1] * 2000, "prompt_logprobs": 100, "n": 128}
        message = server.http.post("/v1/completions", json=costly).json()["error"]["message"]
        assert "max_request_bytes allows 512 MiB" in message
