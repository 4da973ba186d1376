"""The loop of a trial that runs a command: it reads the output, answers the hooks, and reports."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tuneyard.common.nested import Config, Metrics
from tuneyard.model.checkpoint import Checkpoint
from tuneyard.system import processes, sockets
from tuneyard.transport import wire
from tuneyard.trial import context, interpreter
from tuneyard.trial.command import arguments, as_main, failures, hooks, parsing
from tuneyard.trial.command.checkpoint_dir import CheckpointDir
from tuneyard.trial.command.event_files import EventFiles
from tuneyard.trial.command.output import Stream
from tuneyard.trial.command.process import SLURM_DELAY, CommandProcess, execute, fork
from tuneyard.trial.command.sources import Kind
from tuneyard.trial.command.steps import Steps
from tuneyard.trial.command.terminals import Terminal
from tuneyard.trial.messages import Imported, TrialWarning, Usage
from tuneyard.trial.session import Dismissed, Session
from tuneyard.trial.storage import Source

_TICK = 0.1
_SILENCE = 1.0
"""Seconds without output, after which a full progress bar is taken to be finished."""
_SEARCH_TIME_FRACTION = 0.01
_OUTPUT_GRACE = 1.0
"""Seconds for the rest of a pipeline, such as `tee`, once the command has exited."""
_STOP_GRACE = 2.0
_IMPORT_REQUESTS = 10
_IMPORT_REQUEST_WAIT = 0.025


class Watcher:
    """Runs one command as this process's trial. Start it with `execute` or `fork`, then `wait`."""

    _process: CommandProcess

    def __init__(
        self, config: Config, pattern: str | None, saves: bool, variables: Mapping[str, str]
    ) -> None:
        if Session.current is None:
            raise RuntimeError("A command is a trainable: give it to tune.Tuner.")
        self._returned: Metrics = {}
        self.session = session = Session.current
        assignment = session.assignment
        self._steps = Steps(session.program.metrics, pattern)
        self._checkpoints = CheckpointDir(session) if saves else None
        self._event_files = EventFiles(self._steps, assignment.folder, assignment.attempt <= 1)
        output = Stream(self._steps)
        self._terminals = [Terminal(1, output), Terminal(2, Stream(self._steps, output))]
        address = f"tuneyard-{os.urandom(16).hex()}"
        self._listener = sockets.listen_locally(address)
        self._listener.setblocking(False)
        self._variables = _variables(address, config, assignment.trial_id, assignment.folder)
        self._variables |= variables
        self._awaits_imports = self._is_in_call = False
        self._last_output = self._next_search = self._next_tick = time.monotonic() + _TICK
        session.read_share()  # Its threads cannot follow a resize, so it needs a restart for one.
        signal.signal(signal.SIGCHLD, lambda *_: None)  # This wakes `Session.wait`.

    def execute(self, command: Sequence[str]) -> None:
        variables = {"PYTHONUNBUFFERED": "1", **self._variables}  # For one that prints to `tee`.
        try:
            self._started(execute(command, self._streams(), variables))
        except (OSError, ValueError) as error:
            raise failures.cannot_start(command[0], error) from None

    def fork(self, main: Callable[[], object], own_package: str) -> None:
        def run() -> Any:
            self._listener.close()
            for terminal in self._terminals:
                terminal.close()
            as_main.run(main, own_package)

        self._awaits_imports = True
        self._started(fork(run, self._streams(), self._variables))

    def wait(self, name: str, needs_metric: bool) -> None:
        """Report until the command has exited. Raises if it fails, or if the trial is stopped."""
        try:
            while (status := self._process.poll()) is None:
                self._turn()
            self._read_the_rest()
            self._finish(name, status, needs_metric)
        except Dismissed:
            self._stop()
            raise
        finally:
            self._listener.close()
            for terminal in self._terminals:
                os.close(terminal.fd)

    def roll_back(self) -> bool:
        """After a failure: whether a save that was cut short may be its cause. It is undone."""
        return bool(self._checkpoints and not self._steps.count and self._checkpoints.roll_back())

    def _streams(self) -> list[int]:
        return [subprocess.DEVNULL, *(terminal.command_end for terminal in self._terminals)]

    def _started(self, process: CommandProcess) -> None:
        self._process = process
        self.session.tracker.restart_clock()
        for terminal in self._terminals:
            os.close(terminal.command_end)

    def _turn(self) -> None:
        ready = self.session.wait([self._listener.fileno(), *self._open_fds()], _TICK)
        self.session.exit_if_asked()
        self._read_output()
        if self._listener.fileno() in ready:
            self._answer_calls()
        if (now := time.monotonic()) >= self._next_tick:
            self._next_tick = now + _TICK
            self._tick(now)
        self._report()

    def _open_fds(self) -> list[int]:
        return [terminal.fd for terminal in self._terminals if terminal.is_open]

    def _read_output(self) -> None:
        for terminal in reversed(self._terminals):  # Bars come before the lines that sum them up.
            if terminal.is_open and terminal.read():
                self._last_output = time.monotonic()

    def _tick(self, now: float) -> None:
        for terminal in self._terminals if now > self._last_output + _SILENCE else ():
            terminal.stream.bars.count_finished()
        self._event_files.read()
        if now >= self._next_search and not self._steps.ready:
            self._event_files.search()
            has_saved = self._checkpoints and self._checkpoints.has_new_save(settled=True)
            self._next_search = now + (time.monotonic() - now) / _SEARCH_TIME_FRACTION
            if self._checkpoints and has_saved:
                self.session.save(self._checkpoints.copy_to)

    def _report(self, checkpoint: Source | None = None) -> None:
        """A checkpoint goes with the newest step, as the command has not waited for the others."""
        session, steps = self.session, self._steps
        while steps.sources.warnings:
            session.send(TrialWarning(steps.sources.warnings.pop()))
        if steps.ready and self._awaits_imports:
            self._ask_for_imports()
        ready, steps.ready = steps.ready, []
        for result in ready:
            source = (checkpoint or self._new_save()) if result is ready[-1] else None
            if result.corrects_last:
                session.tracker.take_back_step()
            session.report(result.metrics, source)

    def _ask_for_imports(self) -> None:
        """For the template to preload. The command may never reach its exit, where it tells.

        It is asked repeatedly, because Python overlooks a signal that comes just before it blocks.
        """
        self._awaits_imports = False
        for _ in range(_IMPORT_REQUESTS):
            if self._process.poll() is not None:
                return
            os.kill(self._process.pid, as_main.SEND_IMPORTS)
            if self._is_in_call:
                return
            if sockets.is_readable(self._listener, _IMPORT_REQUEST_WAIT):
                self._answer_calls()
                return
            self._read_output()  # It cannot answer while it waits to print.

    def _new_save(self) -> Source | None:
        folder = self._checkpoints
        return folder.copy_to if folder and folder.has_new_save() else None

    def _answer_calls(self) -> None:
        with contextlib.suppress(BlockingIOError):
            connection, _ = self._listener.accept()
            with connection:
                if wire.is_same_user(connection) and (call := _receive(connection)):
                    self._read_output()  # What it has printed before the call comes first.
                    self._is_in_call = True
                    answer = json.dumps(self._answer(*call)).encode()
                    self._is_in_call = False
                    with contextlib.suppress(ConnectionError):
                        connection.sendall(answer, sockets.NO_SIGPIPE)

    def _answer(self, request: str, *given: Any) -> Any:
        session = self.session
        match request, given:
            case "imported", (modules, unsafe):
                session.send(Imported(modules, unsafe))
            case "warn", (text,):
                session.send(TrialWarning(text))
            case _ if session.dismissed:
                raise Dismissed(0)
            case "report", (metrics, folder):
                self._steps.add_report(metrics)
                self._report(Checkpoint(folder) if folder else None)
            case "wandb", (numbers,):
                self._steps.add(Kind.WANDB, parsing.from_mapping(numbers))
                self._report()
            case "get_checkpoint", ():
                checkpoint = context.get_checkpoint()
                return checkpoint and checkpoint._lasting_directory()
            case "should_checkpoint", ():
                return context.should_checkpoint()
            case "gpu", (peak, now):
                session.usage_of_command = Usage(0, peak, now)
                return session.share.caps
            case "event_file", (path,):
                self._event_files.follow(path)
            case "can_prompt", ():
                return session.can_prompt()
            case "prompt", (text,):
                return session.prompt(text)
            case "return", (metrics,):
                self._returned = metrics
        return None

    def _read_the_rest(self) -> None:
        deadline = time.monotonic() + _OUTPUT_GRACE
        self._read_output()
        while self._open_fds() and time.monotonic() < deadline:
            self.session.wait(self._open_fds(), _TICK)
            self._read_output()
        while sockets.is_readable(self._listener):
            self._answer_calls()
        for terminal in self._terminals:
            terminal.stream.close()
        self._event_files.search()
        self._event_files.read()

    def _finish(self, name: str, status: int, needs_metric: bool) -> None:
        session, steps = self.session, self._steps
        if status == 0:
            steps.finish(self._return_value())
        self._report()
        if status >= 0 and (save := self._new_save()):  # A signal may have cut a save short.
            session.save(save)
        if "SLURM_JOB_ID" in os.environ:
            time.sleep(SLURM_DELAY if status else 0)
            if session.has_had_sigterm():  # So had the command, whatever status it has chosen.
                session.interrupted = True
                session.save(None)
        if status:
            raise failures.exited(name, status, steps)
        metrics = session.program.metrics
        if metrics and needs_metric and not (steps.count or session.assignment.progress.step):
            raise failures.no_metric(name, metrics[0], steps)

    def _return_value(self) -> Metrics:
        """A bare number is the metric, unless the program has given that in another way."""
        if hooks.RETURNED in self._returned and not self._steps.count:
            return (
                dict.fromkeys(self.session.program.metrics[:1], self._returned[hooks.RETURNED])
                | self._returned
            )
        return self._returned

    def _stop(self) -> None:
        """Give the command a moment to clean up. What is left dies with this process."""
        # A call that gets no answer raises `SystemExit`, which unwinds more gently than a signal.
        if not (self._is_in_call and self._exits_within(_STOP_GRACE)):
            for child in processes.children():
                processes.signal_tree(child, signal.SIGTERM)
            self._exits_within(_STOP_GRACE)

    def _exits_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._process.poll() is None or processes.children():
            if time.monotonic() > deadline:
                return False
            self.session.wait([self._listener.fileno(), *self._open_fds()], _TICK)
            self._read_output()
            with contextlib.suppress(Dismissed):
                self._answer_calls()
        self._read_output()
        return True


def _variables(address: str, config: Config, trial_id: str, folder: str) -> dict[str, str]:
    return {
        hooks.SOCKET: address,
        hooks.CONFIG: arguments.as_json(config),
        hooks.TRIAL_ID: trial_id,
        hooks.TRIAL_DIR: folder,
        "PYTHONPATH": interpreter.python_path(),
        "PAGER": "cat",  # On a terminal, `git diff` would wait for a key.
        "GIT_PAGER": "cat",
        "PYTHON_COLORS": os.environ.get("PYTHON_COLORS") or "0",  # Tracebacks end up in a file.
        "WANDB_MODE": os.environ.get("WANDB_MODE") or "disabled",
    }


def _receive(connection: socket.socket) -> list[Any] | None:
    """None if the caller has died in the middle of its call."""
    with contextlib.suppress(ConnectionError, ValueError), connection.makefile("rb") as file:
        return list(json.load(file))
    return None
