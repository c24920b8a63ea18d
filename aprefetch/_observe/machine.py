"""What this process may use of the machine, and what it does use."""

import contextlib
import math
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

_RANKS_PER_MACHINE = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
# Per version of cgroups: the folder, the limit, the use, and the part of that which can be freed.
_MEMORY_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def ranks_here() -> int:
    counts = (os.environ.get(name, "") for name in _RANKS_PER_MACHINE)
    return next((int(count) for count in counts if count.isdigit() and int(count)), 1)


def usable_cores(root: Path = Path("/")) -> int:
    """Count this rank's share of the cores that affinity and the container's quota allow."""
    import joblib  # type: ignore[import-untyped]  # slow to import, and seldom needed

    cores = joblib.cpu_count()
    for group in _cgroups(root, ""):  # joblib reads only the outermost
        with contextlib.suppress(OSError, ValueError):  # "max" is no limit
            quota, period = map(int, (group / "cpu.max").read_text().split())
            cores = min(cores, math.ceil(quota / period))
    return max(int(cores) // ranks_here(), 1)


def free_memory(root: Path = Path("/")) -> int:
    return _memory(root)[0]


def spare_memory(root: Path = Path("/")) -> int:
    """Return what may be taken while a tenth of the limit, or at most 8 GiB, stays free."""
    free, limit = _memory(root)
    return free - min(limit // 10, 2**33)


def _memory(root: Path) -> tuple[int, int]:
    """Return the bytes left, and the limit. That may be a container's, which psutil ignores."""
    machine = psutil.virtual_memory()
    free, least = machine.available, machine.total
    for folder, limit, use, cache in _MEMORY_FILES:
        for group in _cgroups(root, folder):
            with contextlib.suppress(OSError, ValueError):
                most = int((group / limit).read_text())
                left = most - int((group / use).read_text())
                details = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                free, least = min(free, left + int(details.get(cache, 0))), min(least, most)
    return max(free, 0), least


def anonymous_memory(pid: int) -> int:
    """Return a process's share of the pages that no file backs, or 0 off Linux.

    A page that a fork has copied counts in full. The plain resident size would not change then.
    """
    with contextlib.suppress(OSError), open(f"/proc/{pid}/smaps_rollup", "rb") as lines:
        return next((1024 * int(x.split()[1]) for x in lines if x.startswith(b"Pss_Anon:")), 0)
    return 0


def memory_of(pids: Iterable[int | None]) -> int | None:
    """Return the bytes that some processes use, with shared pages counted once. Linux only."""
    total = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            total += getattr(psutil.Process(pid).memory_full_info(), "pss", 0)
    return total or None


def _cgroups(root: Path, folder: str) -> Iterator[Path]:
    """Yield the folders of this process's groups, and of those around them."""
    groups = {Path()}  # a container sees its own group as the root
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[-1].lstrip("/"))
            groups |= {group, *group.parents}
    return (root / "sys/fs/cgroup" / folder / group for group in groups)


def core_wait(*, of_all_threads: bool) -> float:
    """Return the seconds that this thread has been ready to run, with no core. Linux only."""
    total = 0
    with contextlib.suppress(OSError):
        threads = os.listdir("/proc/self/task") if of_all_threads else [threading.get_native_id()]
        for thread in threads:
            with (
                contextlib.suppress(OSError),
                open(f"/proc/self/task/{thread}/schedstat", "rb", 0) as file,
            ):
                total += int(file.read(100).split()[1])
    return total / 1e9
