"""How many cores and how much memory this process can really use, inside a container too, and its place in a job."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

WORKING_BYTES = 200_000_000
"""Kept free beside the weights, for activations, logits and the start of a KV cache."""

_ROOT = Path("/")

_MEMORY_LIMITS = {
    "memory.max": "memory.current",
    "memory.high": "memory.current",  # past this, the kernel stalls every allocation
    "memory.limit_in_bytes": "memory.usage_in_bytes",  # cgroup v1
}
"""The files that hold a limit, each with the file that holds the usage."""
_RECLAIMABLE = ("active_file", "inactive_file", "slab_reclaimable")
_NO_MEMORY_LIMIT = 1 << 60  # cgroup v1 spells "unlimited" as a number near 2**63.
_GPU_DEVICES = ("dev/nvidiactl", "dev/dxg", "dev/kfd", "dev/nvhost-ctrl")  # NVIDIA, WSL, ROCm, Jetson


@dataclass(frozen=True)
class Job:
    """The processes that torchrun started: on all machines, and on this one."""

    rank: int
    size: int
    local_rank: int
    local_size: int


def working_bytes(device: str) -> int:
    """What to keep free on a device beside a model's weights, for a pass's values and the start of a KV cache."""
    return 1_000_000_000 if device.startswith("cuda") else WORKING_BYTES


def job() -> Job:
    rank, size, local_rank, local_size = (
        _integer(os.environ.get(name, "")[:9]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    )
    return Job(rank or 0, size or 1, local_rank or 0, local_size or 1)


def has_gpu_driver(root: Path = _ROOT) -> bool:
    """Whether CUDA is worth asking about, which takes the seconds of importing torch."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any((root / device).exists() for device in _GPU_DEVICES)


def default_threads(root: Path = _ROOT) -> int:
    """The least of the physical cores, the CPU affinity and the cgroup quota. `root` holds /proc and /sys.

    A fractional quota rounds down, since the kernel pauses every thread of a group that overspends.
    """
    if sys.platform == "darwin":
        # Level 0 is the fastest cores; a pass would wait for the efficiency cores. macOS 11 has no levels.
        names = ("hw.perflevel0.physicalcpu", "hw.physicalcpu")
        cores = next(filter(None, (_integer(_output("/usr/sbin/sysctl", "-n", name)) for name in names)), None)
    else:
        cores = _physical_cores(root)
    return max(1, min([cores or os.cpu_count() or 1, *_cpu_quotas(root)]))


def available_memory(root: Path = _ROOT) -> int | None:
    """The bytes that can be allocated now without swapping, or None if unknown. `root` holds /proc and /sys."""
    if sys.platform == "darwin":
        return _macos_available_memory()
    bounds = list(_cgroup_headroom(root))
    if (kibibytes := _counters(_read(root / "proc/meminfo")).get("MemAvailable")) is not None:
        bounds.append(kibibytes * 1024)
    return min(bounds, default=None)


def format_bytes(count: float) -> str:
    """A size in decimal units, such as "3.4 GB" or "269 MB"."""
    unit = "B"
    for larger in ("kB", "MB", "GB", "TB"):
        if round(count) < 1000:
            break
        count, unit = count / 1000, larger
    return f"{count:.1f} {unit}" if unit != "B" and round(count, 1) < 100 else f"{count:.0f} {unit}"


def _physical_cores(root: Path) -> int:
    """The cores that the affinity mask reaches. A CPU of unknown topology counts as a core of its own."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cpus = root / "sys/devices/system/cpu"
    return len({_read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu) for cpu in allowed})


def _cpu_quotas(root: Path) -> Iterator[int]:
    for group in _cgroups(root, "cpu"):
        v1 = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        quota, _, period = (_read(group / "cpu.max") or v1).partition(" ")
        if _integer(quota) and _integer(period):
            yield int(quota) // int(period)


def _cgroup_headroom(root: Path) -> Iterator[int]:
    for group in _cgroups(root, "memory"):
        for limit_file, usage_file in _MEMORY_LIMITS.items():
            limit = _integer(_read(group / limit_file))
            if limit is None or limit >= _NO_MEMORY_LIMIT:
                continue
            stat = _counters(_read(group / "memory.stat"))
            # In cgroup v1, only the "total" counters include the groups below.
            reclaimable = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in _RECLAIMABLE)
            pinned = max(0, (_integer(_read(group / usage_file)) or 0) - reclaimable)
            yield max(0, limit - pinned)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of its ancestors, any of which may set a limit.

    A container may mount its own group at the top, in which case the deeper folders do not exist and set nothing.
    """
    for controllers, path in re.findall(r"^\d+:([^:\n]*):/(.*)$", _read(root / "proc/self/cgroup"), re.MULTILINE):
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        group = PurePosixPath(path)
        yield from (mount / ancestor for ancestor in (group, *group.parents))


def _macos_available_memory() -> int | None:
    report = _output("/usr/bin/vm_stat")
    page_size = re.search(r"page size of (\d+) bytes", report)
    if page_size is None:
        return None
    pages = _counters(report)
    return int(page_size[1]) * sum(pages.get(f"Pages {kind}", 0) for kind in ("free", "inactive", "speculative"))


def _counters(text: str) -> dict[str, int]:
    """The lines of the form "name 12" or "name: 12"."""
    return {name: int(value) for name, value in re.findall(r"^([\w ]+?):? +(\d+)", text, re.MULTILINE)}


def _integer(text: str) -> int | None:
    """None for "max", "-1" and anything else that is not a count."""
    return int(text) if text.isdecimal() else None


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""
