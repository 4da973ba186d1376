"""`tuneyard demo`. The sweep itself is in demo_sweep.py."""

from typing import Annotated

import typer

from tuneyard.cli.arguments import StoragePath
from tuneyard.cli.output import exit_on_error


def demo(
    trials: Annotated[int, typer.Option(min=1, help="How many configs to try.")] = 80,
    storage_path: StoragePath = None,
) -> None:
    """Tune a neural network on the handwritten digits that come with scikit-learn."""
    from tuneyard.cli import demo_sweep

    with exit_on_error():
        demo_sweep.main(trials, storage_path)
