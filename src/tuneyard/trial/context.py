"""The functions that a trainable calls: reporting, loading checkpoints, and asking about itself."""

from collections.abc import Mapping
from typing import Any

from tuneyard.common.errors import check_type
from tuneyard.common.notices import Notices
from tuneyard.common.placement import PlacementGroupFactory
from tuneyard.model.checkpoint import Checkpoint
from tuneyard.trial.session import Session

_notices = Notices()


def report(metrics: Mapping[str, Any], *, checkpoint: Checkpoint | None = None) -> None:
    """Report a result. When this returns, the result and its checkpoint survive any crash.

    If the trial is stopped here, the call raises a `SystemExit` instead of returning.
    """
    check_type("checkpoint", checkpoint, Checkpoint)
    if Session.current is None:
        _notices.warn_once("outside", "report() does nothing outside a trial's own process.")
    else:
        Session.current.report(metrics, checkpoint)


def get_checkpoint() -> Checkpoint | None:
    """The checkpoint to resume from, or None if the trial starts from the beginning."""
    if (session := Session.current) is None:
        return None
    session.can_resume = True
    return Checkpoint(session.checkpoint) if session.checkpoint else None


def should_checkpoint() -> bool:
    """Whether the trial's resources are needed elsewhere, so that it should save now."""
    return Session.current is not None and Session.current.checkpoint_wanted()


def get_context() -> "TuneContext":
    return TuneContext()


class TuneContext:
    """Facts about the running trial. Outside one, each is None."""

    def get_experiment_name(self) -> str | None:
        return Session.current.program.experiment if Session.current else None

    def get_trial_id(self) -> str | None:
        return Session.current.assignment.trial_id if Session.current else None

    def get_trial_name(self) -> str | None:
        return Session.current.assignment.trial_name if Session.current else None

    def get_trial_dir(self) -> str | None:
        return Session.current.assignment.folder if Session.current else None

    def get_trial_resources(self) -> PlacementGroupFactory | None:
        """The current share. In a worker or a service, that process's own."""
        bundles = Session.current.read_share() if Session.current else None
        return PlacementGroupFactory(bundles) if bundles else None
