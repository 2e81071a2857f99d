"""How much memory and how many cores this process may use, under the limits of its container too."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

# For cgroups 2 and 1: the limit, the usage, and the entry of memory.stat for file pages that the
# kernel gives up when asked.
_MEMORY_FILES = [
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h
_MAX_RETAINED_BYTES = 2**30
_CPU_FILES = ["cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"]


def get_available_bytes(root: Path = Path("/")) -> int:
    if not (meminfo := _read_words(root / "proc/meminfo")):  # not Linux
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    available = _get_entry(meminfo, "MemAvailable:") * 1024
    for directory in _list_cgroup_directories(root, "memory"):
        for limit_file, usage_file, reclaimable in _MEMORY_FILES:
            match _read_words(directory / limit_file, directory / usage_file):
                case [limit, used] if limit.isdecimal():
                    reclaimable_bytes = _get_entry(_read_words(directory / "memory.stat"), reclaimable)
                    available = min(available, int(limit) - int(used) + reclaimable_bytes)
    return available


def count_usable_cores(visible: int, root: Path = Path("/")) -> int:
    """A container sees all of its host's cores, and threads beyond its quota stall ancestor other."""
    for directory in _list_cgroup_directories(root, "cpu"):
        match _read_words(*(directory / name for name in _CPU_FILES)):
            case [quota, period] if quota.isdecimal():
                visible = min(visible, math.ceil(int(quota) / int(period)))
    return visible


def trim_heap() -> None:
    """glibc would keep what the weights took before they were packed, which is twice what they take now."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def retain_freed_memory() -> None:
    """Makes glibc reuse a step's large arrays. It would unmap them, and page them in at every step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, _MAX_RETAINED_BYTES)


def _list_cgroup_directories(root: Path, controller: str) -> Iterator[Path]:
    """A parent's limit binds too, and a container may see its own group at the top."""
    for membership in _read_words(root / "proc/self/cgroup"):
        if len(fields := membership.split(":", 2)) == 3 and {"", controller} & set(fields[1].split(",")):
            group = Path(fields[2].lstrip("/"))
            yield from (root / "sys/fs/cgroup" / fields[1] / ancestor for ancestor in (group, *group.parents))


def _read_words(*paths: Path) -> list[str]:
    return [word for path in paths if path.exists() for word in path.read_text().split()]


def _get_entry(words: list[str], name: str) -> int:
    return int(words[words.index(name) + 1]) if name in words else 0
