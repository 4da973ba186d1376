"""The class form of a trainable."""

import os
import pickle
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import msgspec

from tuneyard.common.left_out import left_out
from tuneyard.common.nested import Config, Metrics
from tuneyard.common.placement import PlacementGroupFactory
from tuneyard.model.checkpoint import Checkpoint
from tuneyard.model.trial import Progress
from tuneyard.trial.context import TuneContext
from tuneyard.trial.progress import ProgressTracker
from tuneyard.trial.session import Session, plain_metrics

HAS_PARAMETERS = "_tune_has_parameters"
"""An attribute that marks a class from `with_parameters`."""

_DICT_FILE = "_dict_checkpoint.pkl"
_PROGRESS_FILE = ".progress.json"


class SavedCheckpoint(Checkpoint):
    """What `Trainable.save` returns. As in Ray, it also has `checkpoint` and `metrics`."""

    metrics: Metrics = {}

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.path)


@left_out("train_buffered reset", "Only Ray Tune's own controller calls it. Use train()")
class Trainable:
    """Override `setup` and `step`, and for checkpoints `save_checkpoint` and `load_checkpoint`."""

    _tune_logger: Any = None
    _tune_result: Metrics = {}

    def __init__(
        self,
        config: Config | None = None,
        logger_creator: Callable[[Any], Any] | None = None,
        storage: None = None,
    ) -> None:
        """`logger_creator` is for use outside an experiment, which has its own loggers."""
        if storage is not None:
            raise TypeError("A Trainable takes no storage. Give RunConfig a storage_path.")
        self.config = config or {}
        session = Session.current
        self._tune_progress = ProgressTracker(
            self.trial_id, session.assignment.progress if session else Progress()
        )
        if logger_creator and not session:
            self._tune_logger = logger_creator(self.config)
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

    def log_result(self, result: Metrics) -> None:
        """Gets each result, with its automatic keys, before it is reported. It may change it."""
        if self._tune_logger:
            self._tune_logger.on_result(result)

    def cleanup(self) -> None:
        """Runs at the end of each attempt or, if `reset_config` carries it over, of the last."""

    def reset_config(self, new_config: Config) -> bool:
        """With `reuse_actors`: get ready for another trial and return True, in place of `setup`."""
        return False

    @classmethod
    def default_resource_request(cls, config: Config) -> Any:
        """The resources of a trial with this config, or None for one CPU."""
        return None

    @classmethod
    def resource_help(cls, config: Config) -> str:
        """How to change what `default_resource_request` asks for."""
        return ""

    @property
    def iteration(self) -> int:
        return self._iteration

    @property
    def _iteration(self) -> int:
        return self._tune_progress.progress.iteration

    @_iteration.setter
    def _iteration(self, iteration: int) -> None:
        """RLlib keeps the count in its own checkpoints."""
        tracker = self._tune_progress
        tracker.progress = msgspec.structs.replace(tracker.progress, iteration=iteration)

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
        folder = TuneContext().get_trial_dir() or getattr(self._tune_logger, "logdir", None)
        return folder or os.getcwd()

    def get_config(self) -> Config:
        return self.config

    def get_state(self) -> dict[str, Any]:
        progress = self._tune_progress.progress
        return {
            "iteration": progress.iteration,
            "time_total": progress.seconds,
            "timesteps_total": progress.totals.get("timesteps_total"),
            "episodes_total": progress.totals.get("episodes_total"),
            "last_result": self._tune_result or None,
        }

    def get_auto_filled_metrics(
        self,
        now: Any = None,
        time_this_iter: float | None = None,
        timestamp: int | None = None,
        debug_metrics_only: bool = False,
    ) -> Metrics:
        """What to add to each result, beside the counters and times that all trials get."""
        return {"config": self.config}

    def get_current_ip_pid(self) -> tuple[str, int]:
        return Session.current.assignment.host if Session.current else "127.0.0.1", os.getpid()

    def is_actor(self) -> bool:
        """Whether it runs as a trial, which in Ray Tune makes it an actor."""
        return Session.current is not None

    def export_model(self, export_formats: str | list[str], export_dir: str | None = None) -> Any:
        formats = [export_formats] if isinstance(export_formats, str) else export_formats
        return self._export_model(formats, export_dir or self.logdir)

    def _export_model(self, export_formats: list[str], export_dir: str) -> dict[str, str]:
        """Override it to write the model in each format, and return the path of each."""
        return {}

    def train(self) -> Metrics:
        """Run one `step`, and return its result with the automatic keys."""
        self._tune_progress.restart_clock()
        metrics = self.step()
        self._tune_progress.stop_clock()
        result = self._tune_progress.add_automatic_keys(
            metrics if isinstance(metrics, Mapping) else plain_metrics(metrics)
        )
        result |= self.get_auto_filled_metrics(time_this_iter=result["time_this_iter_s"])
        self.log_result(result)
        self._tune_result = result
        return result

    # The methods below are for running a trainable yourself, outside an experiment.

    def save(self, checkpoint_dir: str | None = None) -> SavedCheckpoint:
        folder = Path(checkpoint_dir or tempfile.mkdtemp())
        folder.mkdir(parents=True, exist_ok=True)
        write_checkpoint(self, folder)
        saved = SavedCheckpoint(folder)
        saved.metrics = dict(self._tune_result)
        return saved

    def restore(self, checkpoint_path: Any) -> None:
        """From a `Checkpoint`, or the path of one."""
        checkpoint = getattr(checkpoint_path, "checkpoint", checkpoint_path)
        if not hasattr(checkpoint, "as_directory"):
            checkpoint = Checkpoint(checkpoint)
        with checkpoint.as_directory() as folder:
            if (file := Path(folder, _PROGRESS_FILE)).exists():  # Ray Tune's have none.
                progress = msgspec.json.decode(file.read_bytes(), type=Progress)
                self._tune_progress = ProgressTracker(self.trial_id, progress)
            read_checkpoint(self, Path(folder))

    def stop(self) -> None:
        if self._tune_logger:
            self._tune_logger.close()
        self.cleanup()


def is_trainable_class(value: Any) -> bool:
    """Also for a subclass of Ray Tune's own `Trainable`, which in a trial is one of ours."""
    return isinstance(value, type) and any(map(_is_base, value.__mro__))


def overrides(kind: type, method: str) -> bool:
    return not _is_base(next(base for base in kind.__mro__ if method in vars(base)))


def _is_base(kind: type) -> bool:
    rays = "ray.tune.trainable.trainable", "Trainable"
    return kind is Trainable or (kind.__module__, kind.__name__) == rays


def can_save(kind: type) -> bool:
    return overrides(kind, "save_checkpoint")


def can_load(kind: type) -> bool:
    return overrides(kind, "load_checkpoint")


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
