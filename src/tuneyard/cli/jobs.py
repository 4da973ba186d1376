"""`tuneyard job`: a command as a one-trial experiment, with this terminal and these signals."""

import contextlib
import os
import signal
import socket
import sys
import threading
from pathlib import Path
from types import FrameType
from typing import Any

from tuneyard import tune
from tuneyard.model.trial import Trial
from tuneyard.policies.callback import Callback
from tuneyard.transport import wire
from tuneyard.trial.command import ENDING, job

_PASSED_ON = (*ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)


class _Terminal(Callback):
    def __init__(self) -> None:
        self.name = f"tuneyard-{os.urandom(16).hex()}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{self.name}")
        self._listener.listen()
        self._line: socket.socket | None = None
        self._running = False
        self._shown = 0
        threading.Thread(target=self._hand_over, daemon=True).start()
        for number in _PASSED_ON:
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._pass_on)

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        self._running = any(trial.status == Trial.RUNNING for trial in trials)
        for trial in trials:  # What a command on another node prints goes to its log.
            with (
                contextlib.suppress(FileNotFoundError),
                open(Path(trial.path, "output.log"), "rb") as log,
            ):
                log.seek(self._shown if self._shown <= os.fstat(log.fileno()).st_size else 0)
                sys.stdout.buffer.write(log.read())
                sys.stdout.buffer.flush()
                self._shown = log.tell()

    def __reduce__(self) -> tuple[Any, ...]:
        return Callback, ()

    def _hand_over(self) -> None:
        while True:
            line, _ = self._listener.accept()
            with contextlib.suppress(OSError):
                if wire.is_same_user(line):
                    socket.send_fds(line, [b"."], [0, 1, 2])
                    self._line = line

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        with contextlib.suppress(OSError):
            if self._running and self._line:
                self._line.send(bytes([number]), socket.MSG_NOSIGNAL)
                return
        if number in ENDING:  # It waits, or is frozen, and so cannot act on it.
            sys.exit(128 + number)


def run(command: list[str], resources: dict[str, float], on_recall: int, **settings: Any) -> int:
    terminal = _Terminal()
    (result,) = tune.Tuner(
        tune.with_resources(job, resources),
        param_space={"command": command, "signal": on_recall, "socket": terminal.name},
        tune_config=tune.TuneConfig(chdir_to_trial_dir=False),
        run_config=tune.RunConfig(verbose=0, callbacks=[terminal], **settings),
    ).fit()
    status: int = result.metrics.get("status", 1)
    return 128 - status if status < 0 else status
