import pytest

from common.addresses import Address
from common.machine import free_memory_bytes, usable_cores

VERSION_2 = {
    "proc/self/cgroup": "0::/pod/container",
    "sys/fs/cgroup/pod/container/memory.max": "max",
    "sys/fs/cgroup/pod/memory.max": "5000",
    "sys/fs/cgroup/pod/memory.stat": "anon 1000\nfile 3000\nshmem 0",
    "sys/fs/cgroup/pod/cpu.max": "150000 100000",
}
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/docker/x\n3:cpu,cpuacct:/docker/x",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000",
    "sys/fs/cgroup/memory/memory.stat": "cache 3000\ntotal_rss 1000",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_a_containers_limits_are_respected(tmp_path, files):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    write("proc/meminfo", "MemTotal: 900 kB\nMemAvailable: 100 kB")
    assert free_memory_bytes(tmp_path) == 102_400
    for name, text in files.items():
        write(name, text)
    assert (free_memory_bytes(tmp_path), usable_cores(tmp_path)) == (4000, 1)


@pytest.mark.parametrize("text", ["node-1:80", "[::1]:50052", "127.0.0.1:65535"])
def test_addresses_round_trip(text):
    assert str(Address.parse(text)) == text


@pytest.mark.parametrize("text", ["", "node", ":80", "::1:80", "a:0", "a:99999", "http://a:80"])
def test_bad_addresses_are_refused(text):
    with pytest.raises(ValueError, match="not host:port"):
        Address.parse(text)
