"""`tuneyard resume`."""

from tuneyard.cli.arguments import Folder, OptionalTrial
from tuneyard.cli.to_driver import send_to_driver


def resume(folder: Folder, trial: OptionalTrial = None) -> None:
    """Resume what you paused with tuneyard pause."""
    send_to_driver(folder, "resume", trial)
