"""A trial's connection to its agent: reporting, staging checkpoints, and obeying the answers."""

import contextlib
import functools
import os
import select
import shutil
import signal
import tempfile
import threading
import traceback
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tuneyard.common.nested import KeyPath, Metrics
from tuneyard.common.plain import LimitError, plain
from tuneyard.core.resources import CPU
from tuneyard.model.checkpoint import Checkpoint
from tuneyard.model.retries import BucketError
from tuneyard.system import files, sockets
from tuneyard.transport.channel import Channel
from tuneyard.trial import debugger, memory, reported_objects, storage_errors, threads
from tuneyard.trial.bucket import TrialBucket
from tuneyard.trial.libraries import ImportWatch
from tuneyard.trial.messages import (
    Answer,
    Assignment,
    CheckpointWanted,
    Continue,
    DiskFull,
    DiskGranted,
    DiskRequest,
    Exit,
    Message,
    Outage,
    Prompt,
    Report,
    SaveNow,
    SetShare,
    Staged,
    ToTrial,
    TrialWarning,
    Typed,
    Usage,
    WorkerMessage,
    to_trial,
)
from tuneyard.trial.program import Program
from tuneyard.trial.progress import Counted, ProgressTracker
from tuneyard.trial.storage import Parts, Source, TrialFolder, Writer


class Dismissed(SystemExit):
    """Unwinds a trial that has been stopped or paused, running its `finally` blocks."""


class Session:
    """The state of the attempt that runs in this process, which is found in `Session.current`."""

    current: "Session | None" = None

    def __init__(
        self,
        channel: Channel[ToTrial],
        program: Program,
        imports: ImportWatch,
        assignment: Assignment,
        early: list[ToTrial],
    ) -> None:
        self.program = program
        self.pid = os.getpid()
        self.dismissed = False
        self._may_stay = False
        self.can_resume = False
        self.saver: Writer | None = None
        """Set by a trainable that can checkpoint whenever it is asked."""
        self.unreported: Checkpoint | None = None
        """What `tune.checkpoint_dir` has saved since the last report."""
        self._channel = channel
        self._imports = imports
        self._allocator = memory.Allocator()
        self._inbox: deque[ToTrial] = deque()
        self._lock = threading.RLock()
        self._checkpoint_wanted = False
        self._typed: deque[str] = deque()
        self.worker_messages: deque[WorkerMessage] = deque()
        self.has_workers = False
        self.reporters: set[threading.Thread] = set()
        """The threads that have reported."""
        self.leftover_threads: set[threading.Thread] = set()
        """Those of earlier trials in this process."""
        self.usage_of_command: Usage | None = None
        self._sort_messages(early)
        self.assignment = assignment
        self.checkpoint_path = assignment.checkpoint
        self.tracker = ProgressTracker(assignment.trial_id, assignment.progress, assignment.host)
        self._cpus_read: int | None = None
        """The number of CPUs that the trainable has last seen, if it has ever looked."""
        self._uses_old_cpus = False
        self._set_share(assignment.share)
        # Python writes the number of each handled signal to this pipe, even for a user's handler.
        self._signals, self._signal_writer = files.nonblocking_pipe()
        signal.set_wakeup_fd(self._signal_writer, warn_on_full_buffer=False)
        self._terminated = False
        self.interrupted = False
        """Set by a trainable that has answered `should_checkpoint()` by ending its command."""

    @functools.cached_property
    def storage(self) -> TrialFolder:
        folder = Path(self.program.payload).parent
        if bucket := self.program.bucket:
            return TrialBucket(folder, self.assignment, bucket, self._tell_of_outage)
        return TrialFolder(folder, self.assignment)

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The latest that the attempt has reported, or else the one that it started from."""
        return self.storage.checkpoint(self.checkpoint_path) if self.checkpoint_path else None

    def report(self, metrics: Any, source: Source | None = None, last: bool = False) -> None:
        """Send a result, and return once it is stored. Raises `Dismissed` if told to exit."""
        if (thread := threading.current_thread()) in self.leftover_threads:
            raise RuntimeError("report() was called by a thread of a trial that has ended.")
        with self.exclusive("report()"):
            self.reporters.add(thread)
            objects: dict[KeyPath, Any] = {}
            result = plain_metrics(metrics, objects)
            self.tracker.stop_clock()
            source = source or self.unreported
            staged = self._stage(source) if source else None
            if self.unreported:
                self.set_unreported(None)
            if not isinstance(metrics, Counted):
                result = self.tracker.add_automatic_keys(result)
            if staged:
                result["should_checkpoint"] = True
            self._uses_old_cpus = self._cpus_read not in (None, self._cpus)
            self._send_report(result, staged, last, objects)
            if not last:
                self._await_answer()
                self.tracker.restart_clock()

    def save_unreported(self) -> None:
        """Add a checkpoint that no report has followed to the result that was reported last."""
        if self.unreported and not self.dismissed and os.getpid() == self.pid:
            self.save(self.unreported)

    def save(self, source: Source | None) -> None:
        """Add a checkpoint to the result that was reported last."""
        with self.exclusive("report()"):
            self._send_report(None, self._stage(source) if source else None)
            self.set_unreported(None)
            self._await_answer()

    def set_unreported(self, checkpoint: Checkpoint | None) -> None:
        if self.unreported:
            shutil.rmtree(self.unreported.path, ignore_errors=True)
        self.unreported = checkpoint

    def ask(self, request: Message) -> Answer:
        """Send a request, and wait for its answer with no timeout. Call inside `exclusive`."""
        self.send(request)
        answer = self._await_answer()
        assert isinstance(answer, Answer)
        return answer

    def can_prompt(self) -> bool:
        """If not, the user is told how to get a prompt."""
        if not self.program.has_terminal:
            self.send(TrialWarning(debugger.ADVICE))
        return self.program.has_terminal

    def prompt(self, text: str) -> str:
        """Show a debugger's output on the driver's terminal, and return the line typed there."""
        with self.exclusive("breakpoint()"):
            self._channel.send(Prompt(plain(text)))
            while not self._typed:
                self._sort_messages(self._channel.receive(wait=True))
                if any(isinstance(message, Exit) for message in self._inbox):
                    self.dismissed = True
                    raise Dismissed(0)
            return self._typed.popleft()

    def next_worker_message(self) -> WorkerMessage | Answer:
        """Wait for a message from the trial's workers or, in a worker, from its trial."""
        while not (self.worker_messages or self._inbox):
            self._sort_messages(self._channel.receive(wait=True))
        message = self._await_answer() if self._inbox else self.worker_messages.popleft()
        assert isinstance(message, WorkerMessage | Answer)
        return message

    def has_message_within(self, seconds: float) -> bool:
        return bool(self.worker_messages) or sockets.is_readable(self._channel.socket, seconds)

    def wait(self, fds: Iterable[int], timeout: float) -> Container[int]:
        """Those of `fds` that can be read. A signal or a message from the agent ends the wait."""
        poll = select.poll()
        for fd in (*fds, self._signals, *[self._channel.socket.fileno()] * (not self.dismissed)):
            poll.register(fd, select.POLLIN)
        ready = dict(poll.poll(timeout * 1000))
        if self._signals in ready:
            self.has_had_sigterm()
        return ready

    def close(self) -> None:
        signal.set_wakeup_fd(-1)
        os.close(self._signal_writer)
        os.close(self._signals)
        self._signals = -1

    def leave(self) -> None:
        """For a forked child that goes on as a program of its own."""
        Session.current = None
        self.close()
        self._channel.close()

    def may_stay(self) -> bool:
        """Whether the driver would have the process run another trial after this one."""
        is_wanted = self._may_stay if self.dismissed else not self._checkpoint_wanted
        # The peaks of an "auto" share would count what earlier trials have left.
        is_plain = not (self.assignment.role or self.assignment.measured or self.share.bundles[1:])
        return is_wanted and is_plain and not self.has_had_sigterm()

    def exit_if_asked(self) -> None:
        """Raise `Dismissed` if an order to exit has arrived."""
        with self._lock:
            self._sort_messages(self._channel.receive())
            if self._inbox:
                self._await_answer()

    @contextlib.contextmanager
    def exclusive(self, call: str) -> Iterator[None]:
        """Let only this thread talk to the agent. `call` names the user's call in errors."""
        if os.getpid() != self.pid:
            raise RuntimeError(
                f"{call} was called in a child of the trial's process. Call it in the trainable "
                "itself, and pass values between the two."
            )
        if self.dismissed:
            # The trainable caught `Dismissed`, and would otherwise go on training for nothing.
            self._exit_now()
        while not self._lock.acquire(timeout=0.1):
            if self.has_workers:
                raise RuntimeError(f"{call} cannot be called while another thread runs workers.")
        try:
            yield
        finally:
            self._lock.release()

    def report_storage_error(self, error: BaseException, saving: bool = False) -> bool:
        """If storage caused an error, tell the driver and return True.

        The driver then ends the run without counting a failure, so that a restore loses nothing.
        """
        folder = self.assignment.folder
        if isinstance(error, Dismissed) or not storage_errors.caused(error, folder, saving):
            return False
        summary = traceback.format_exception_only(error)[0].strip()[:500]
        temporary = tempfile.tempdir or "the temporary directory"
        cause = f"a save in {os.path.basename(folder)} or in {temporary} failed with {summary}"
        if os.getpid() == self.pid:
            self._channel.send(DiskFull(plain(cause)))
        return True

    def read_share(self) -> list[dict[str, float]]:
        """For the trainable. One that reads it only at its start is restarted for new CPUs."""
        self._cpus_read = self._cpus
        return self.share.bundles

    def usage(self) -> Usage | None:
        if self.usage_of_command:
            return self.usage_of_command
        device = next(iter(self.share.caps), 0)
        return memory.usage(device) if self.assignment.measured or self.share.gpus else None

    def is_capped(self) -> bool:
        return any(cap < 1 for cap in self.share.caps.values())

    def was_terminated(self) -> bool:
        """Whether a SIGTERM has arrived and was handled by the user's code."""
        return self.has_had_sigterm() and signal.getsignal(signal.SIGTERM) is not ignore_sigterm

    def has_had_sigterm(self) -> bool:
        with contextlib.suppress(OSError):
            self._terminated |= signal.SIGTERM in os.read(self._signals, 1 << 16)
        return self._terminated

    def checkpoint_wanted(self) -> bool:
        if os.getpid() == self.pid and self._lock.acquire(blocking=False):
            try:
                self._sort_messages(self._channel.receive())
            finally:
                self._lock.release()
        return self._checkpoint_wanted

    def send(self, message: Message) -> None:
        # Check for new imports at the first report, so that the template learns early from a long
        # trial, and at every other kind of message. Later reports skip the check for speed.
        check_imports = not isinstance(message, Report) or (
            message.progress.step == self.assignment.progress.step + 1
        )
        new_imports = self._imports.new_imports() if check_imports else None
        self._channel.send(*([new_imports, message] if new_imports else [message]))

    def _send_report(
        self,
        result: Metrics | None,
        staged: Staged | None,
        last: bool = False,
        objects: Mapping[KeyPath, Any] = {},
    ) -> None:
        self.send(
            Report(
                self.tracker.progress,
                result,
                staged,
                self.usage(),
                can_save=bool(self.saver) and not self.has_workers,
                can_resume=self.can_resume,
                last=last,
                uses_old_cpus=self._uses_old_cpus,
                objects=reported_objects.pack(objects),
                interrupted=self.interrupted,
            )
        )

    def _await_answer(self) -> ToTrial:
        """Wait for the answer to the last message, and obey any orders that come before it."""
        while True:
            match message := self._next_message():
                case Continue():
                    self.checkpoint_path = message.checkpoint or self.checkpoint_path
                    return message
                case DiskGranted() | Answer():
                    return message
                case SaveNow():
                    staged = self._stage(self.saver) if self.saver else None
                    self.saver = self.saver if staged else None
                    self._send_report(None, staged)
                case SetShare():
                    self._set_share(message)
                    self._send_report(None, None)
                case Exit():
                    self.dismissed, self._may_stay = True, message.may_stay
                    raise Dismissed(0)

    def _set_share(self, share: SetShare) -> None:
        if share.threads:
            if threads.has_fixed_pool() and self._cpus_read is None:
                self._cpus_read = self._cpus
            threads.resize(share.threads)
        self.share, self._uses_old_cpus = share, False
        self._cpus: int = max(1, int(sum(bundle.get(CPU, 0) for bundle in share.bundles)))
        self._allocator.cap(share.caps)

    def _stage(self, source: Source) -> Staged | None:
        """Write a checkpoint, for the driver to publish."""
        if self.program.asks_for_disk:
            self._channel.send(DiskRequest(self._size_of(source)))
            self._await_answer()
        step = self.tracker.progress.step
        try:
            return self.storage.stage(source, step)
        except BaseException as error:
            blame_storage = self.report_storage_error(error, saving=True)
            self.storage.discard(step)
            if blame_storage:  # Wait to be ended, or the trainable might catch the error and go on.
                self._await_answer()
            raise

    def _size_of(self, source: Source) -> int | None:
        """If it is known before the checkpoint is written."""
        if isinstance(source, Checkpoint):
            return sum(self.storage.file_sizes(source).values())
        return source.size if isinstance(source, Parts) else None

    def _tell_of_outage(self, error: BucketError) -> None:
        """Called on any thread. A channel's short writes are never interleaved."""
        if os.getpid() == self.pid:
            Channel(self._channel.socket, to_trial).send(Outage(error.cause[:500]))

    def _next_message(self) -> ToTrial:
        while not self._inbox:
            self._sort_messages(self._channel.receive(wait=True))
        return self._inbox.popleft()

    def _sort_messages(self, messages: list[ToTrial]) -> None:
        """Queue received messages by kind. If the agent has died, so does this process."""
        for message in messages:
            if isinstance(message, CheckpointWanted):
                self._checkpoint_wanted = True
            elif isinstance(message, Typed):
                self._typed.append(message.line)
            elif isinstance(message, WorkerMessage):
                self.worker_messages.append(message)
            else:
                self._inbox.append(message)
            if isinstance(message, Continue):
                self._checkpoint_wanted = message.checkpoint_wanted
        if self._channel.ended and not self._inbox:
            self._exit_now()

    def _exit_now(self) -> None:
        os.kill(self.pid, signal.SIGKILL)


def ignore_sigterm(number: int, frame: object) -> None:
    """Ignore SIGTERM in the trial alone. With SIG_IGN, its children would ignore it as well."""
    if Session.current and os.getpid() != Session.current.pid:
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)


def plain_metrics(metrics: Any, objects: dict[KeyPath, Any] | None = None) -> Metrics:
    """Check a result, and convert its tensors, arrays and the like to plain values."""
    if not isinstance(metrics, Mapping):
        raise TypeError(
            f'A result must be a dict such as {{"loss": 0.1}}, not {type(metrics).__name__}.'
        )
    try:
        converted: Metrics = plain(metrics, objects)
    except LimitError as error:
        raise ValueError(
            f"The report is too large: {error}. Put bulky data in a checkpoint, or in a file in "
            "the trial's folder."
        ) from None
    return converted
