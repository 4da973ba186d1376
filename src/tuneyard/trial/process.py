"""The main function of a forked process, which starts and exits like an ordinary program."""

import faulthandler
import functools
import os
import signal
import socket
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from tuneyard.core.lifecycle import Outcome
from tuneyard.transport.channel import Channel
from tuneyard.trial import exiting, memory, messages, runner
from tuneyard.trial.libraries import ImportWatch
from tuneyard.trial.messages import Ended
from tuneyard.trial.program import Program, log_paths
from tuneyard.trial.session import Dismissed, Session, ignore_sigterm


def main(
    connection: socket.socket, program: Program, imports: ImportWatch, is_followed: bool
) -> NoReturn:
    """With `is_followed`, the template hears of each import as it begins."""
    status = 1
    try:
        channel, trials = Channel(connection, messages.to_trial), runner.Runner(program)
        if not (received := _await_assignment(channel)):
            os._exit(1)  # The agent has died, or has cancelled this attempt.
        imports.start(channel.socket if is_followed else None)
        while received:
            ended = _run_attempt(
                *_start_session(channel, program, imports, trials, *received), trials
            )
            received = _await_assignment(channel) if ended.stays else None
        trials.close()
        status = int(ended.outcome is Outcome.RAISED)
        exiting.run_exit_handlers()
    except Dismissed:  # A worker was stopped while it waited for the others to start.
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _await_assignment(
    channel: Channel[messages.ToTrial],
) -> tuple[messages.Assignment, list[messages.ToTrial]] | None:
    """With the messages that have come after it. Any before it were for the last trial."""
    while received := channel.receive(wait=True):
        for index, message in enumerate(received):
            if isinstance(message, messages.Assignment):
                return message, received[index + 1 :]
    return None


def _start_session(
    channel: Channel[messages.ToTrial],
    program: Program,
    imports: ImportWatch,
    trials: runner.Runner,
    assignment: messages.Assignment,
    early: list[messages.ToTrial],
) -> tuple[Session, Callable[[], None]]:
    """Return the session, and the function to run in it."""
    if Session.current:
        Session.current.close()
    start = channel, program, imports, assignment, early
    match assignment.role:
        case messages.AsWorker():
            from tuneyard.trial.worker import WorkerSession

            return (worker := WorkerSession(*start)), worker.work
        case messages.AsService():
            from tuneyard.trial.service_server import ServiceSession

            return (service := ServiceSession(*start)), service.serve
    session = Session(*start)
    return session, functools.partial(trials.run, session)


def _run_attempt(session: Session, main: Callable[[], None], trials: runner.Runner) -> Ended:
    program = session.program
    if program.bucket:
        _fetch_logs(session)
    _reset_process(program, session.assignment)
    Session.current = session
    ended = runner.run(session, main)
    # A child that the trainable forked also gets here, if it returns instead of exiting.
    if os.getpid() != session.pid:
        return ended
    is_reusable = program.reuses_processes and not ended.failure and session.may_stay()
    if is_reusable and trials.can_run_another(session):
        exiting.flush_output()
        if session.share.gpus:
            memory.release_gpu_cache()
        ended = replace(ended, stays=True)
    session.send(ended)
    return ended


def _fetch_logs(session: Session) -> None:
    """An earlier attempt may have run on another node, and this one adds to its logs."""
    assignment = session.assignment
    if assignment.role or assignment.attempt > 1:
        for log in map(Path, set(log_paths(session.program, assignment))):
            if log.is_relative_to(assignment.folder):
                session.storage.files.fetch(log)


def _reset_process(program: Program, assignment: messages.Assignment) -> None:
    """Replace the template's output files, directory and signal handlers with the attempt's."""
    runner.enter_folder(program, assignment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Slurm sends SIGTERM to every process of a job. Only the driver or the agent should act on it.
    signal.signal(
        signal.SIGTERM, ignore_sigterm if "SLURM_JOB_ID" in os.environ else signal.SIG_DFL
    )
    faulthandler.enable()
