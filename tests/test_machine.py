import os
import sys

import pytest

from foredraft import machine

GB = 10**9
MEMINFO = {"proc/meminfo": "MemTotal:  99 kB\nMemFree:  1 kB\nMemAvailable:   15625000 kB\nActive(file): 5 kB\n"}
V1 = {"proc/self/cgroup": "5:cpuset:/x\n4:memory:/pod/app\n3:cpu,cpuacct:/pod/app\n0::/\n"}
V2 = {"proc/self/cgroup": "0::/pod/app\n"}
EIGHT_CORES_TWO_THREADS_EACH = {
    f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}\n" for cpu in range(16)
}


def group(path, **files):
    return {f"sys/fs/cgroup/{path}/{name.replace('_', '.', 1)}": f"{text}\n" for name, text in files.items()}


@pytest.fixture
def linux(tmp_path, monkeypatch):
    def build(files, affinity=range(16)):
        monkeypatch.setattr(sys, "platform", "linux")
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(affinity), raising=False)
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return build


@pytest.mark.parametrize(("affinity", "threads"), [(range(16), 8), ({0, 1, 2}, 3), ({0, 8, 1, 9}, 2)])
def test_threads_are_the_physical_cores_within_the_affinity(linux, affinity, threads):
    assert machine.default_threads(linux(EIGHT_CORES_TWO_THREADS_EACH, affinity)) == threads


def test_without_a_topology_every_allowed_cpu_counts(linux):
    assert machine.default_threads(linux({}, range(5))) == 5


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        (V2 | group("pod/app", cpu_max="max 100000"), 8),
        (V2 | group("pod/app", cpu_max="350000 100000"), 3),
        (V2 | group("pod/app", cpu_max="20000 100000"), 1),
        (V2 | group("pod/app", cpu_max="6400000 100000"), 8),
        (V2 | group("pod/app", cpu_max="600000 100000") | group("pod", cpu_max="100000 50000"), 2),
        (V2 | group(".", cpu_max="400000 100000"), 4),
        (V2 | group("pod/other", cpu_max="100000 100000"), 8),
        (V2 | group("pod/app", cpu_max="nonsense") | group("pod", cpu_max="1 0"), 8),
        (V1 | group("cpu/pod/app", cpu_cfs_quota_us=-1, cpu_cfs_period_us=100000), 8),
        (V1 | group("cpu/pod", cpu_cfs_quota_us=300000, cpu_cfs_period_us=100000), 3),
        (V1 | group("cpu/x", cpu_cfs_quota_us=300000, cpu_cfs_period_us=100000), 8),
    ],
)
def test_the_tightest_quota_above_the_process_caps_the_threads(linux, files, threads):
    assert machine.default_threads(linux(EIGHT_CORES_TWO_THREADS_EACH | files)) == threads


@pytest.mark.parametrize(
    ("files", "available"),
    [
        ({}, None),
        (MEMINFO, 16 * GB),
        (MEMINFO | V2 | group("pod/app", memory_max="max", memory_current=GB), 16 * GB),
        (MEMINFO | V2 | group("pod/app", memory_max=64 * GB, memory_current=GB), 16 * GB),
        (MEMINFO | V2 | group("pod/app", memory_max=GB, memory_current=2 * GB), 0),
        (MEMINFO | V2 | group("pod/app", memory_max="max", memory_high=3 * GB, memory_current=GB), 2 * GB),
        (MEMINFO | V2 | group("pod", memory_max=8 * GB, memory_high=3 * GB, memory_current=GB), 2 * GB),
        (MEMINFO | V2 | group("pod/app", memory_max=2 * GB, memory_high="max", memory_current=GB), GB),
        (V2 | group("pod/app", memory_max=4 * GB) | group("pod", memory_max=8 * GB, memory_current=7 * GB), GB),
        (V1 | group("memory/pod/app", memory_limit_in_bytes=2**63 - 4096, memory_usage_in_bytes=GB), None),
    ],
)
def test_memory_is_the_tightest_of_the_machine_and_its_groups(linux, files, available):
    assert machine.available_memory(linux(files)) == available


def test_page_cache_counts_as_available_but_shared_memory_does_not(linux):
    stat = f"anon {GB}\nfile {6 * GB}\nshmem {GB}\ninactive_file {2 * GB}\nactive_file {3 * GB}"
    files = group("pod/app", memory_max=8 * GB, memory_current=7 * GB, memory_stat=stat)
    assert machine.available_memory(linux(MEMINFO | V2 | files)) == 6 * GB


def test_only_the_reclaimable_part_of_the_slab_is_available(linux):
    stat = f"anon {GB}\nslab_reclaimable {4 * GB}\nslab_unreclaimable {2 * GB}\nslab {6 * GB}"
    files = group("pod/app", memory_max=8 * GB, memory_current=7 * GB, memory_stat=stat)
    assert machine.available_memory(linux(MEMINFO | V2 | files)) == 5 * GB


def test_cgroup_v1_counts_the_page_cache_of_the_whole_subtree(linux):
    stat = f"inactive_file 0\ntotal_inactive_file {2 * GB}\ntotal_active_file {GB}"
    files = group("memory", memory_limit_in_bytes=8 * GB, memory_usage_in_bytes=7 * GB, memory_stat=stat)
    assert machine.available_memory(linux(MEMINFO | V1 | files)) == 4 * GB


def test_macos_asks_its_own_tools(tmp_path, monkeypatch):
    report = "Statistics: (page size of 16384 bytes)\nPages free:   10.\nPages active:  500.\nPages inactive:  20.\n"
    outputs = {"/usr/bin/vm_stat": report, "hw.perflevel0.physicalcpu": "6", "hw.physicalcpu": "10"}
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(machine, "_output", lambda *command: outputs.get(command[-1], ""))
    assert (machine.default_threads(tmp_path), machine.available_memory()) == (6, 30 * 16384)
    del outputs["hw.perflevel0.physicalcpu"]
    assert machine.default_threads(tmp_path) == 10
    outputs.clear()
    assert (machine.default_threads(tmp_path), machine.available_memory()) == (os.cpu_count(), None)


def test_the_real_machine_gives_plausible_figures():
    assert 1 <= machine.default_threads() <= os.cpu_count()
    assert 0 < machine.available_memory() <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize(
    ("count", "text"),
    [
        *[(0, "0 B"), (999, "999 B"), (1000, "1.0 kB"), (99_960_000, "100 MB"), (269_060_552, "269 MB")],
        *[(999_900_000, "1.0 GB"), (3_422_777_952, "3.4 GB"), (2 * 10**15, "2000 TB")],
    ],
)
def test_format_bytes(count, text):
    assert machine.format_bytes(count) == text
