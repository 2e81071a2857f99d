import pytest

from server.engine.host_resources import count_usable_cores, get_available_bytes

UNLIMITED = {"memory.max": "max", "memory.current": "5", "cpu.max": "max 100000"}
LIMITED_PARENT = {
    "a/memory.max": "900",
    "a/memory.current": "500",
    "a/memory.stat": "anon 9\ninactive_file 50",
    "a/cpu.max": "250000 100000",
}
VERSION_1 = {
    "memory/memory.limit_in_bytes": "700",
    "memory/memory.usage_in_bytes": "1",
    "cpu,cpuacct/cpu.cfs_quota_us": "50000",
    "cpu,cpuacct/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize(
    ("groups", "files", "memory", "cores"),
    [
        ("0::/", UNLIMITED, 8192, 64),
        ("0::/a/b", LIMITED_PARENT, 450, 3),
        ("4:memory:/docker/x\n2:cpu,cpuacct:/docker/x", VERSION_1, 699, 1),
    ],
)
def test_a_container_limits_memory_and_cores(tmp_path, groups, files, memory, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": groups, "proc/meminfo": "MemAvailable: 8 kB"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (get_available_bytes(tmp_path), count_usable_cores(64, tmp_path)) == (memory, cores)
