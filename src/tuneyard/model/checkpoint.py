"""Checkpoints: folders that a trial stages and the driver publishes by renaming."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

STAGING_PREFIX = ".staging-"
PUBLISHED_PREFIX = "checkpoint_"
CLASH_SUFFIX = "_saved"
"""Added to a checkpoint's name if the trial has itself made a folder of that name."""
_METADATA = ".metadata.json"


class Checkpoint:
    """A folder of files from which a trial can go on."""

    def __init__(self, path: str | os.PathLike[str], filesystem: None = None) -> None:
        self.path = local_path(path, filesystem)

    @classmethod
    def from_directory(cls, path: str | os.PathLike[str]) -> "Checkpoint":
        return cls(path)

    @contextlib.contextmanager
    def as_directory(self) -> Iterator[str]:
        """The folder itself, not a copy: only read from it."""
        yield self._existing()

    def to_directory(self, path: str | os.PathLike[str] | None = None) -> str:
        """Copy the files to `path`, or to a new temporary folder, and return where they are."""
        source = self._existing()
        target = tempfile.mkdtemp(prefix=PUBLISHED_PREFIX) if path is None else os.fspath(path)
        return shutil.copytree(source, target, dirs_exist_ok=True)

    def get_metadata(self) -> dict[str, Any]:
        file = Path(self._existing(), _METADATA)
        return json.loads(file.read_bytes()) if file.exists() else {}

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        draft = Path(self._existing(), _METADATA + ".new")
        draft.write_text(json.dumps(metadata))
        draft.replace(draft.with_name(_METADATA))

    def update_metadata(self, metadata: dict[str, Any]) -> None:
        self.set_metadata(self.get_metadata() | metadata)

    def _arguments(self) -> dict[str, Any]:
        """The constructor's argument that is not an attribute, for the journal."""
        return {"filesystem": None}

    def _existing(self) -> str:
        if not os.path.isdir(self.path):
            raise FileNotFoundError(
                f"The checkpoint {self.path} is not a folder. Pass the folder that holds the "
                "files, and call report() while a temporary folder still exists."
            )
        return self.path

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and self.path == other.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"Checkpoint(filesystem=local, path={self.path})"


def local_path(path: str | os.PathLike[str], filesystem: object = None) -> str:
    text = os.fspath(path).removeprefix("file://")
    if "://" in text or filesystem is not None:
        raise ValueError(
            f"Cannot use {text}: tuneyard stores to local and mounted folders only, and takes no "
            "filesystem object. Mount the storage and give its path."
        )
    return os.path.abspath(os.path.expanduser(text))


def stage(checkpoint: Checkpoint, staging: Path, trial_folder: Path) -> None:
    """Copy a checkpoint to a hidden folder beside the trial's published ones."""
    # Not shutil.copytree, which goes on past a full disk and then hides the error number.
    for path in _contents(checkpoint, trial_folder):
        target = staging / path.relative_to(checkpoint.path)
        if path.is_dir():
            target.mkdir()
        else:
            shutil.copy(path, target)


def size_to_stage(checkpoint: Checkpoint, trial_folder: Path) -> int:
    return sum(
        path.stat().st_size for path in _contents(checkpoint, trial_folder) if path.is_file()
    )


def _contents(checkpoint: Checkpoint, trial_folder: Path) -> Iterator[Path]:
    def walk(folder: Path) -> Iterator[Path]:
        # The source may be the trial's own folder, which holds the target and earlier checkpoints.
        own = folder.samefile(trial_folder)
        for path in folder.iterdir():
            if not (own and (path.name.startswith(STAGING_PREFIX) or is_published(path.name))):
                yield path
                if path.is_dir():
                    yield from walk(path)

    with checkpoint.as_directory() as source:
        return walk(Path(source))


def published_name(number: int) -> str:
    return f"{PUBLISHED_PREFIX}{number:06d}"


def is_published(name: str) -> bool:
    return bool(re.fullmatch(rf"{PUBLISHED_PREFIX}\d{{6,}}({CLASH_SUFFIX})*", name))


def published_number(name: str) -> int:
    """The number in a published checkpoint's name, or -1 for any other name."""
    return int(name.split("_")[1]) if is_published(name) else -1


def link_tree(source: str, target: str) -> None:
    """Copy a published checkpoint, which never changes, by hard links where the disk has them."""

    def link(file: str, copy: str) -> None:
        try:
            os.link(file, copy)
        except OSError:
            shutil.copy(file, copy)

    shutil.copytree(source, target, copy_function=link)


def folder_size(folder: str | Path) -> int:
    return sum(
        os.stat(os.path.join(parent, name)).st_size
        for parent, _, names in os.walk(folder)
        for name in names
    )
