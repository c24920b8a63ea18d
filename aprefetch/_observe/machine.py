"""What this process may use of the machine, and what it does use."""

import contextlib
import math
import os
from collections.abc import Iterable
from pathlib import Path

_RANKS_PER_MACHINE = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")


def usable_cores(root: Path = Path("/")) -> int:
    """Count this rank's share of the cores that affinity and the cgroup's quota allow."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    counts = (os.environ.get(name, "") for name in _RANKS_PER_MACHINE)
    ranks = next((int(count) for count in counts if count.isdigit() and int(count)), 1)
    return max(int(min(allowed, _cgroup_quota(root)) / ranks), 1)


def _cgroup_quota(root: Path) -> float:
    groups = {Path()}  # a container sees its own group as the root
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[-1].lstrip("/"))
            groups |= {group, *group.parents}
    quotas = [math.inf]
    base = root / "sys/fs/cgroup"
    for group in groups:
        with contextlib.suppress(OSError, ValueError):  # version 2, which says "max" for none
            quota, period = (base / group / "cpu.max").read_text().split()
            quotas.append(int(quota) / int(period))
        with contextlib.suppress(OSError, ValueError):  # version 1, which says -1
            quota = (base / "cpu" / group / "cpu.cfs_quota_us").read_text()
            period = (base / "cpu" / group / "cpu.cfs_period_us").read_text()
            quotas.append(int(quota) / int(period))
    return min(quota for quota in quotas if quota > 0)


def memory_of(pids: Iterable[int | None]) -> int | None:
    """Return the bytes that some processes use, with shared pages counted once. Linux only."""
    sizes = [_kibibytes(Path(f"/proc/{pid}/smaps_rollup"), "Pss:") for pid in pids]
    return sum(size or 0 for size in sizes) or None


def free_memory() -> int | None:
    return _kibibytes(Path("/proc/meminfo"), "MemAvailable:")


def _kibibytes(file: Path, label: str) -> int | None:
    with contextlib.suppress(OSError):
        for line in file.read_text().splitlines():
            if line.startswith(label):
                return int(line.split()[1]) * 1024
    return None
