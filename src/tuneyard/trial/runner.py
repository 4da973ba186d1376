"""Running a function, generator or class trainable, and describing how it ended."""

import contextlib
import functools
import inspect
import os
import pickle
import re
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from tuneyard.common import pickling
from tuneyard.common.errors import CommandError
from tuneyard.common.nested import DEFAULT_METRIC, Config
from tuneyard.common.plain import plain
from tuneyard.core.lifecycle import Outcome
from tuneyard.core.resources import GPU
from tuneyard.model.trial import Failure
from tuneyard.system import processes
from tuneyard.trial import exiting, own_ray
from tuneyard.trial import trainable as classes
from tuneyard.trial.memory import ran_out_of
from tuneyard.trial.messages import Assignment, Ended, TrialWarning
from tuneyard.trial.program import Program, log_paths, read_payload
from tuneyard.trial.progress import Counted
from tuneyard.trial.session import Dismissed, Session

_MAX_PICKLED_ERROR = 100_000
_MAX_DETAILS = 100_000


def run(session: Session, main: Callable[[], None]) -> Ended:
    outcome, failure, ran_out = Outcome.RETURNED, None, None
    try:
        main()
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code not in (0, None):
            ran_out = ran_out_of(error)
            if not ran_out:
                session.report_storage_error(error)
            if ran_out == GPU and session.is_capped() and not session.assignment.measured:
                error.add_note(
                    'PyTorch is held to the trial\'s share. Ask for more, or for "auto".'
                )
            outcome, failure = Outcome.RAISED, describe(error, session.program.launch_folder)
    if outcome is Outcome.RETURNED and session.dismissed:
        outcome = Outcome.DISMISSED
    elif outcome is Outcome.RETURNED and session.was_terminated():
        outcome, failure = Outcome.DIED, Failure("The trial was sent SIGTERM, and ended early.")
    return Ended(outcome, failure, session.usage(), ran_out, session.was_terminated())


def enter_folder(program: Program, assignment: Assignment) -> None:
    """Send output to the attempt's logs, and go to the directory in which it starts."""
    for target, path in enumerate(log_paths(program, assignment), start=1):
        if os.path.dirname(path) != assignment.folder:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(log, target)
        os.close(log)
    if program.start_in_trial_folder:
        os.chdir(assignment.folder)
    elif program.reuses_processes:
        os.chdir(program.launch_folder)


class Runner:
    """Runs the trials of one process: one or, with `reuse_actors`, several in turn."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._trainable: Any = None
        self._instance: classes.Trainable | None = None
        self._last_session: Session | None = None

    def run(self, session: Session) -> None:
        if len(session.share.bundles) > 1:
            own_ray.size_to_share(session)
        if self._last_session and self._instance is None:
            session.leftover_threads = _other_threads()
        try:
            self._train(session)
        finally:
            self._last_session = session
            was_dismissed = isinstance(sys.exception(), Dismissed)
            if not (was_dismissed and self._can_reset() and session.may_stay()):
                self.close()
            session.save_unreported()  # After an error too, so that a retry goes on from it.

    def can_run_another(self, session: Session) -> bool:
        """Not if the trial has left something running, other than for the instance that is kept."""
        if self._instance is not None:
            return True
        ray = sys.modules.get("ray._private.worker")
        # Many libraries leave a daemon thread, which does no harm unless it reports.
        has_threads = any(not t.daemon or t in session.reporters for t in _other_threads())
        return not (has_threads or processes.children() or (ray and ray.global_worker.connected))

    def close(self) -> None:
        instance, self._instance = self._instance, None
        if instance is not None:
            instance.cleanup()

    def _train(self, session: Session) -> None:
        config = functools.partial(pickle.loads, session.assignment.config)
        if self._instance is not None and self._reset(self._instance, session, config()):
            self._run_instance(self._instance, session)
        elif isinstance(trainable := self._load(), type):
            self._run_instance(trainable(config()), session)
        else:
            _run_function(session, trainable, config())

    def _load(self) -> Any:
        """As in Ray Tune, it keeps its globals, but not what it did to its parameters."""
        if (kept := self._trainable) is not None and not _has_arguments(kept):
            return kept
        loaded = read_payload(self._program.payload)
        if kept is not None:
            return _with_new_arguments(kept, loaded)
        self._trainable = None if hasattr(loaded, classes.HAS_PARAMETERS) else loaded
        return loaded

    def _can_reset(self) -> bool:
        reset = getattr(type(self._instance), "reset_config", classes.Trainable.reset_config)
        return self._program.reuses_processes and reset is not classes.Trainable.reset_config

    def _reset(self, instance: classes.Trainable, session: Session, config: Config) -> bool:
        """If it declines or fails, it is cleaned up."""
        before = instance.config, instance._tune_progress, instance._tune_result
        instance.config, instance._tune_progress, instance._tune_result = (
            config,
            session.tracker,
            {},
        )
        answer = False
        try:
            answer = instance.reset_config(config)
        finally:
            if not answer:
                instance.config, instance._tune_progress, instance._tune_result = before
                self._close_for_last_trial(session)
        if answer is None:
            session.send(TrialWarning("is set up anew, since reset_config() did not return True."))
        return bool(answer)

    def _close_for_last_trial(self, session: Session) -> None:
        """Its `cleanup` runs in that trial's folder, and the new trial is not blamed for it."""
        assert self._last_session
        try:
            _switch_to(self._last_session)
            self.close()
        except Exception as error:
            traceback.print_exc()
            session.send(
                TrialWarning(f"follows a trial whose cleanup() raised {plain(repr(error))}.")
            )
        finally:
            self._instance = None
            _switch_to(session)

    def _run_instance(self, instance: classes.Trainable, session: Session) -> NoReturn:
        self._instance, kind = instance, type(instance)
        instance._tune_progress = session.tracker
        if checkpoint := session.checkpoint:
            with checkpoint.as_directory() as folder:
                classes.read_checkpoint(instance, Path(folder))
            instance._tune_progress = session.tracker  # It may have restored its whole __dict__.
        if classes.can_save(kind):
            session.can_resume = classes.can_load(kind)
            session.saver = functools.partial(classes.write_checkpoint, instance)
        frequency = session.program.checkpoint_frequency
        train = kind.train if _extends(kind.train) else classes.Trainable.train
        while True:
            result = Counted(train(instance))
            result.pop("config", None)  # The driver has it.
            due = bool(frequency) and instance.iteration % frequency == 0
            saver = session.saver if due or result.get("should_checkpoint") else None
            session.report(result, saver)


def _other_threads() -> set[threading.Thread]:
    return set(threading.enumerate()) - {threading.main_thread()}


def _switch_to(session: Session) -> None:
    exiting.flush_output()
    enter_folder(session.program, session.assignment)
    Session.current = session


def _has_arguments(function: Any) -> bool:
    is_partial = type(function) is functools.partial
    return is_partial and bool(function.args or function.keywords or _has_arguments(function.func))


def _with_new_arguments(kept: Any, new: Any) -> Any:
    if not _has_arguments(kept):
        return kept
    return functools.partial(_with_new_arguments(kept.func, new.func), *new.args, **new.keywords)


def _run_function(session: Session, function: Callable[[Config], Any], config: Config) -> None:
    session.tracker.restart_clock()
    returned = function(config)
    if inspect.iscoroutine(returned):
        import asyncio

        returned = asyncio.run(returned)
    if inspect.isasyncgen(returned):
        raise TypeError("An async trainable cannot yield its results: call tune.report().")
    if inspect.isgenerator(returned):
        with contextlib.closing(returned):
            while True:
                try:
                    yielded = next(returned)
                except StopIteration as end:
                    returned = end.value
                    break
                if yielded is not None:
                    session.report(_as_metrics(yielded))
    if returned is not None and not session.dismissed and os.getpid() == session.pid:
        session.report(_as_metrics(returned), last=not session.was_terminated())


def _extends(train: Callable[..., Any]) -> bool:
    """Whether a class's `train` calls `super().train()`, and so is not an unrelated method."""
    code = getattr(inspect.unwrap(train), "__code__", None)
    return code is not None and {"super", "train"} <= set(code.co_names)


def _as_metrics(value: Any) -> Mapping[str, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(score := plain(value), int | float):
        return {DEFAULT_METRIC: score}
    raise TypeError(
        f"A trainable may return or yield a dict of metrics or a number, not "
        f"{type(value).__name__}. Save other things in a checkpoint."
    )


def describe(error: BaseException, launch_folder: str) -> Failure:
    """Print an error to the log, and pack it for the driver without tuneyard's own frames."""
    if isinstance(error, CommandError):
        return Failure(str(error), f"{error}\n{error.output}".rstrip())
    if isinstance(error, OSError) and (found := _in_launch_folder(error, launch_folder)):
        error.add_note(
            f"{found!r} is in the launch directory, {launch_folder}, but a trial starts in its "
            "own folder. Use an absolute path, or TuneConfig(chdir_to_trial_dir=False)."
        )
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    details = "".join(traceback.format_exception(type(error), error, frames))
    with contextlib.suppress(OSError, ValueError):
        print(details, file=sys.stderr)
    pickled = None
    with contextlib.suppress(Exception):
        pickled = pickling.pack_for_storage(error, "the exception")
    words = " ".join(line.strip() for line in traceback.format_exception_only(error))
    summary = words.partition(" Traceback (most recent call last)")[0]
    return Failure(
        plain(summary[:1000]),
        plain(details[-_MAX_DETAILS:]),
        pickled if pickled and len(pickled) < _MAX_PICKLED_ERROR else None,
    )


def _in_launch_folder(error: OSError, launch_folder: str) -> str | None:
    """A relative path in the error that is missing here but exists in the launch directory."""
    # Many libraries put the name only in their message.
    named = [error.filename] if error.filename else re.findall(r"[^\s'\"`:,()]+", str(error)[:500])
    for name in named:
        missing = isinstance(name, str | os.PathLike) and not os.path.lexists(name)
        if missing and os.path.lexists(os.path.join(launch_folder, name)):
            return str(name)
    return None
