"""Results from a Ray Train V2 trainer that runs inside a trial."""

import contextlib
from typing import Any

from ray.train import UserCallback

from tuneyard.common.plain import plain
from tuneyard.engines.ray import in_trial
from tuneyard.transport import wire
from tuneyard.trial.session import Session

CHECKPOINT_PATH_KEY = "checkpoint_path"


class TuneReportCallback(UserCallback):  # type: ignore[misc]
    """Reports rank 0's metrics, and where Ray Train has put its checkpoint, as the trial's."""

    def __init__(self) -> None:
        if Session.current is None or in_trial.__name__ not in Session.current.program.set_up:
            raise RuntimeError(
                "TuneReportCallback needs a trial on the Ray engine: call ray.init() first."
            )
        self._socket = in_trial.report_socket()

    def after_report(
        self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Any
    ) -> None:
        result = plain(metrics[0]) | ({CHECKPOINT_PATH_KEY: checkpoint.path} if checkpoint else {})
        # A trial that is stopped closes the connection, and Ray then ends this process too.
        with contextlib.suppress(ConnectionError), wire.connect(self._socket) as line:
            wire.send(line, wire.pack(result, "the metrics"))
            wire.receive(line)
