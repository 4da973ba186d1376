"""What the core wants the user to know. `ui/warnings.py` puts these into words."""

from msgspec import Struct

from tuneyard.core.reasons import NeverFits, Reason


class KeepsShare(Struct, frozen=True):
    """The scheduler asked for a share that could never fit."""

    because: NeverFits


class CannotPause(Struct, frozen=True):
    """Every way to pause the trial would lose work."""

    obstacle: Reason


class CannotRestart(Struct, frozen=True):
    """The trial should restart, but has no checkpoint to go on from."""

    wanted_for: Reason


class PauseLifted(Struct, frozen=True):
    """A paused trial holds what another one needs, and cannot be stored."""

    blocked: int


class LosesWork(Struct, frozen=True):
    """Nothing else could break a deadlock."""

    because: Reason


class WaitsForOtherPrograms(Struct, frozen=True):
    """Nothing of ours runs, and still the trial does not fit."""

    shortage: Reason


TrialWarning = (
    KeepsShare | CannotPause | CannotRestart | PauseLifted | LosesWork | WaitsForOtherPrograms
)
