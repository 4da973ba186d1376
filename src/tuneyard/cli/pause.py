"""`tuneyard pause`."""

from tuneyard.cli.arguments import Folder, OptionalTrial
from tuneyard.cli.to_driver import send_to_driver


def pause(folder: Folder, trial: OptionalTrial = None) -> None:
    """Pause one trial or all of them. Each pauses at its next report."""
    send_to_driver(folder, "pause", trial)
