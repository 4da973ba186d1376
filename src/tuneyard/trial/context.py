"""The functions that a trainable calls: reporting, loading checkpoints, and asking about itself."""

from collections.abc import Mapping
from typing import Any

from tuneyard.common.errors import check_type
from tuneyard.common.left_out import left_out
from tuneyard.common.notices import Notices
from tuneyard.common.placement import PlacementGroupFactory
from tuneyard.model.checkpoint import Checkpoint
from tuneyard.model.trial_storage import TrialStorage
from tuneyard.trial.command import hooks
from tuneyard.trial.messages import AsWorker
from tuneyard.trial.session import Session, plain_metrics

_notices = Notices()


def report(metrics: Mapping[str, Any], *, checkpoint: Checkpoint | None = None) -> None:
    """Report a result. When this returns, the result and its checkpoint survive any crash.

    If the trial is stopped here, the call raises a `SystemExit` instead of returning.
    """
    check_type("checkpoint", checkpoint, Checkpoint)
    if Session.current:
        Session.current.report(metrics, checkpoint)
    elif hooks.variable(hooks.SOCKET):
        hooks.call("report", plain_metrics(metrics), checkpoint and checkpoint._lasting_directory())
    else:
        _notices.warn_once("outside", "report() does nothing outside a trial's own process.")


def get_checkpoint() -> Checkpoint | None:
    """The checkpoint to resume from, or None if the trial starts from the beginning."""
    if (session := Session.current) is None:
        folder = hooks.variable(hooks.SOCKET) and hooks.call("get_checkpoint")
        return Checkpoint(folder) if folder else None
    session.can_resume = True
    return session.checkpoint


def should_checkpoint() -> bool:
    """Whether the trial's resources are needed elsewhere, so that it should save now."""
    if Session.current:
        return Session.current.checkpoint_wanted()
    return bool(hooks.variable(hooks.SOCKET) and hooks.call("should_checkpoint"))


def get_context() -> "TuneContext":
    return TuneContext()


@left_out("get_metadata", "Pass such values in the config, or with tune.with_parameters()")
class TuneContext:
    """Facts about the running trial. Outside one, each is None.

    The ranks are those of `run_workers`. Any other process is rank 0 of 1.
    """

    def get_experiment_name(self) -> str | None:
        return Session.current.program.experiment if Session.current else None

    def get_trial_id(self) -> str | None:
        session = Session.current
        return session.assignment.trial_id if session else hooks.variable(hooks.TRIAL_ID) or None

    def get_trial_name(self) -> str | None:
        return Session.current.assignment.trial_name if Session.current else None

    def get_trial_dir(self) -> str | None:
        session = Session.current
        return session.assignment.folder if session else hooks.variable(hooks.TRIAL_DIR) or None

    def get_trial_resources(self) -> PlacementGroupFactory | None:
        """The current share. In a worker or a service, that process's own."""
        bundles = Session.current.read_share() if Session.current else None
        return PlacementGroupFactory(bundles) if bundles else None

    def get_storage(self) -> TrialStorage | None:
        return Session.current.storage.paths() if Session.current else None

    def get_world_rank(self) -> int:
        return _worker().rank

    def get_world_size(self) -> int:
        return _worker().world_size

    def get_local_rank(self) -> int:
        return _worker().local_rank

    def get_local_world_size(self) -> int:
        return _worker().local_world_size

    def get_node_rank(self) -> int:
        return _worker().node_rank


def _worker() -> AsWorker:
    role = Session.current and Session.current.assignment.role
    return role if isinstance(role, AsWorker) else AsWorker(0, 1, 0, 1, 0, 1, "")
