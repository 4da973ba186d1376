"""The class form of a trainable."""

import os
import pickle
import tempfile
from pathlib import Path
from typing import Any

import cloudpickle
import msgspec

from tuneyard.common.nested import Config, Metrics
from tuneyard.common.placement import PlacementGroupFactory
from tuneyard.model.checkpoint import Checkpoint
from tuneyard.model.trial import Progress
from tuneyard.trial.context import TuneContext
from tuneyard.trial.progress import ProgressTracker
from tuneyard.trial.session import Session

_DICT_FILE = "_dict_checkpoint.pkl"
_PROGRESS_FILE = ".progress.json"


class Trainable:
    """Override `setup` and `step`, and for checkpoints `save_checkpoint` and `load_checkpoint`."""

    def __init__(self, config: Config | None = None) -> None:
        self.config = config or {}
        session = Session.current
        self._tune_progress = ProgressTracker(
            self.trial_id, session.assignment.progress if session else Progress()
        )
        self.setup(self.config)

    def setup(self, config: Config) -> None:
        """Prepare for training. Runs once in each attempt, before any `load_checkpoint`."""

    def step(self) -> Metrics:
        """Train for one iteration and return its metrics."""
        raise NotImplementedError(f"{type(self).__name__} must define step().")

    def save_checkpoint(self, checkpoint_dir: str) -> dict[str, Any] | None:
        """Write files into `checkpoint_dir`, or return a dict."""
        raise NotImplementedError(f"{type(self).__name__} does not define save_checkpoint().")

    def load_checkpoint(self, checkpoint: Any) -> None:
        """Take back the dict that `save_checkpoint` returned, or else the folder that it filled."""
        raise NotImplementedError(f"{type(self).__name__} must define load_checkpoint().")

    def cleanup(self) -> None:
        """Runs at the end of each attempt."""

    def reset_config(self, new_config: Config) -> bool:
        """Never called, since no process runs two trials. Subclasses may still override it."""
        return False

    @classmethod
    def default_resource_request(cls, config: Config) -> Any:
        """The resources of a trial with this config, or None for one CPU."""
        return None

    @property
    def iteration(self) -> int:
        return self._tune_progress.progress.iteration

    @property
    def training_iteration(self) -> int:
        return self.iteration

    @property
    def trial_id(self) -> str:
        return TuneContext().get_trial_id() or "default"

    @property
    def trial_name(self) -> str:
        return TuneContext().get_trial_name() or "default"

    @property
    def trial_resources(self) -> PlacementGroupFactory | None:
        return TuneContext().get_trial_resources()

    @property
    def logdir(self) -> str:
        return TuneContext().get_trial_dir() or os.getcwd()

    def get_config(self) -> Config:
        return self.config

    # The methods below are for running a trainable yourself, outside an experiment.

    def train(self) -> Metrics:
        self._tune_progress.restart_clock()
        metrics = self.step()
        self._tune_progress.stop_clock()
        return self._tune_progress.add_automatic_keys(metrics)

    def save(self, checkpoint_dir: str | None = None) -> Checkpoint:
        folder = Path(checkpoint_dir or tempfile.mkdtemp())
        folder.mkdir(parents=True, exist_ok=True)
        write_checkpoint(self, folder)
        return Checkpoint(folder)

    def restore(self, checkpoint_path: str | Checkpoint) -> None:
        folder = Path(getattr(checkpoint_path, "path", str(checkpoint_path)))
        progress = msgspec.json.decode((folder / _PROGRESS_FILE).read_bytes(), type=Progress)
        self._tune_progress = ProgressTracker(self.trial_id, progress)
        read_checkpoint(self, folder)

    def stop(self) -> None:
        self.cleanup()


def can_save(kind: type[Trainable]) -> bool:
    return kind.save_checkpoint is not Trainable.save_checkpoint


def can_load(kind: type[Trainable]) -> bool:
    return kind.load_checkpoint is not Trainable.load_checkpoint


def write_checkpoint(trainable: Trainable, folder: Path) -> bool:
    """Have the trainable save itself, and say whether it saved anything."""
    write_state(trainable, folder)
    saved = any(folder.iterdir())
    (folder / _PROGRESS_FILE).write_bytes(msgspec.json.encode(trainable._tune_progress.progress))
    return saved


def write_state(trainable: Any, folder: Path) -> None:
    state = trainable.save_checkpoint(str(folder))
    if isinstance(state, dict):
        with (folder / _DICT_FILE).open("wb") as file:
            cloudpickle.dump(state, file)
    elif state is not None and state != str(folder):
        raise TypeError(
            f"save_checkpoint() must return a dict, checkpoint_dir or None, not {state!r}."
        )


def read_checkpoint(trainable: Any, folder: Path) -> None:
    if (folder / _DICT_FILE).exists():
        with (folder / _DICT_FILE).open("rb") as file:
            trainable.load_checkpoint(pickle.load(file))
    else:
        trainable.load_checkpoint(str(folder))
