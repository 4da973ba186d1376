"""`tuneyard stop`."""

from tuneyard.cli.arguments import Folder, OptionalTrial
from tuneyard.cli.to_driver import send_to_driver


def stop(folder: Folder, trial: OptionalTrial = None) -> None:
    """Stop one trial for good, or stop the whole run so that it can be restored later."""
    send_to_driver(folder, "stop", trial)
