"""The CPUs and memory that this process may really use."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_MEGABYTE = 1 << 20


def cpus(root: Path = Path("/")) -> float:
    """The least that CPU affinity, cgroups and a Slurm allocation allow."""
    has_affinity = hasattr(os, "sched_getaffinity")
    limits: list[float] = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for group in _cgroups(root, "cpu"):
        quota = _numbers(group / "cpu.max") or [
            *_numbers(group / "cpu.cfs_quota_us"),
            *_numbers(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2:
            limits.append(quota[0] / quota[1])
    limits += _slurm("SLURM_CPUS_ON_NODE")
    # A container with half a CPU can still run the default trial, slowly.
    return max(1.0, min(limits))


def memory(root: Path = Path("/")) -> int:
    """The least that the machine, cgroups and a Slurm allocation allow, in bytes."""
    limits = [psutil.virtual_memory().total]
    for group in _cgroups(root, "memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    limits += [size * _MEGABYTE for size in _slurm("SLURM_MEM_PER_NODE")]
    for size in _slurm("SLURM_MEM_PER_CPU"):
        limits += [size * count * _MEGABYTE for count in _slurm("SLURM_CPUS_ON_NODE")]
    return min(limits)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroups, v1 or v2, and all their ancestors, since any may set a limit."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(path.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / level


def _numbers(path: Path) -> list[int]:
    """The numbers in a control file, or none if it is missing or says "no limit"."""
    words = _text(path).split()
    return [int(word) for word in words] if all(map(str.isdigit, words)) else []


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _slurm(name: str) -> list[int]:
    value = os.environ.get(name, "")
    return [int(value)] if value.isdigit() and int(value) else []


def boot_id() -> str:
    """Changes with each boot, after which stored process ids and monotonic times mean nothing."""
    return Path("/proc/sys/kernel/random/boot_id").read_text()
