"""`tuneyard.Slurm`, and reading it from tuneyard.toml."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from tuneyard.common.errors import check_count, check_type, did_you_mean, parse_size
from tuneyard.common.user_files import InputError, parse_seconds, read_toml

MAX_JOBS = 1000
FILE_NAME = "tuneyard.toml"

_RESERVED_OPTIONS = re.compile(
    r"--(job-name|output|error|chdir|array|wrap|requeue|signal|nodes|wait)\b|-[JoeDaNW]"
)


@dataclass(frozen=True, kw_only=True)
class Slurm:
    """The jobs to ask Slurm for. Each has `cpus`, `gpus` and `memory` on one node.

    Up to `max_jobs` are submitted to `qos`, and up to `max_scavenger_jobs` more to the preemptible
    `scavenger_qos`. `setup` holds shell lines that run at the start of each job, and
    `sbatch_options` any further options for sbatch.
    """

    partition: str | None = None
    cpus: int = 1
    gpus: int = 0
    qos: str | None = None
    max_jobs: int = 1
    scavenger_qos: str | None = None
    max_scavenger_jobs: int = 0
    account: str | None = None
    time_limit: str | int | None = None
    """As sbatch takes it, where a bare number is minutes; or such as "4h"."""
    memory: str | int | None = None
    gpu_type: str | None = None
    setup: Sequence[str] = ()
    sbatch_options: Sequence[str] = ()
    driver_host: str | None = None
    """The name or address by which nodes reach this machine, if that is not its host name."""

    def __post_init__(self) -> None:
        for name, least in ("cpus", 1), ("gpus", 0), ("max_jobs", 0), ("max_scavenger_jobs", 0):
            check_count(name, getattr(self, name), least)
        for name in ("partition", "qos", "scavenger_qos", "account", "gpu_type", "driver_host"):
            check_type(name, getattr(self, name), str)
        for name in ("setup", "sbatch_options"):
            lines = getattr(self, name)
            if not (isinstance(lines, list | tuple) and all(isinstance(n, str) for n in lines)):
                raise TypeError(f'{name} must be a list of text: write {name}=["..."].')
        if not 0 < self.max_jobs + self.max_scavenger_jobs <= MAX_JOBS:
            raise ValueError(f"max_jobs and max_scavenger_jobs must add up to 1 to {MAX_JOBS}.")
        if bool(self.scavenger_qos) != bool(self.max_scavenger_jobs):
            raise ValueError("Give scavenger_qos and max_scavenger_jobs together.")
        if self.gpu_type and not self.gpus:
            raise ValueError("gpu_type needs gpus.")
        for option in self.sbatch_options:
            if _RESERVED_OPTIONS.match(option) or not option.startswith("-"):
                raise ValueError(
                    f'sbatch_options cannot hold {option!r}. Write each as "--name=value", '
                    "and leave the job's name, files, signals and nodes to tuneyard."
                )
        if self.seconds == 0:
            raise ValueError("time_limit must be more than 0.")
        if self.memory is not None and self.bytes < 1 << 20:
            raise ValueError(f'memory is {self.memory!r}, under a megabyte. Write it as in "16GB".')

    @property
    def seconds(self) -> float | None:
        """The time limit in seconds, if there is one."""
        if self.time_limit is None:
            return None
        text = str(self.time_limit)
        if days := re.fullmatch(r"(\d+)-(\d+)(?::(\d+))?", text):
            text = f"{days[1]}d{days[2]}h{days[3] or 0}m"
        try:
            return parse_seconds(f"{text}m" if text.isdigit() else text)
        except ValueError as error:
            raise ValueError(f"time_limit: {error}.") from None

    @property
    def bytes(self) -> int:
        """The memory in bytes, or 0 if it is left to Slurm."""
        return 0 if self.memory is None else parse_size("memory", self.memory)


def load(path: Path = Path(FILE_NAME)) -> Slurm:
    table = read_toml(path).get("slurm")
    if not isinstance(table, dict):
        raise InputError(f"{path} needs a [slurm] table, with keys such as partition and gpus.")
    known = [field.name for field in fields(Slurm)]
    for key in table.keys() - set(known):
        raise InputError(
            f"{path}: slurm.{key} is not a key.{did_you_mean(key, known) or f' They are {known}.'}"
        )
    try:
        return Slurm(**table)
    except (TypeError, ValueError) as error:
        raise InputError(f"{path}: {error}") from None
