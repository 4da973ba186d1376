"""An agent's handle on one template: starting it, and killing its processes from outside."""

import math
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Set

from tuneyard.agent.templates.messages import AttemptId, from_template
from tuneyard.system import processes
from tuneyard.system.open_files import OpenFileLimit
from tuneyard.transport.channel import Channel
from tuneyard.trial.program import Program

_BOOT = (
    "import gc, sys; gc.disable(); "  # Until the template has its program.
    "default = [entry for entry in sys.path if entry]; sys.path[:] = sys.argv[4:]; "
    "from tuneyard.agent.templates import supervisor; supervisor.main(default)"
)
_ID_VARIABLE = "TUNEYARD_TEMPLATE"
"""Every process below a supervisor inherits this, so it can be found if the supervisor dies."""


class TemplateHandle:
    """A running template with its supervisor, and the attempts that it has been given."""

    def __init__(self, program: Program, environment: dict[str, str], log: str) -> None:
        self.environment = environment
        self.has_program = False
        self.preloaded_count = 0
        """How many entries of the list of libraries it has been told to import."""
        self.unanswered_preloads = 0
        self.retired = False
        """It gets no new attempts, and is stopped when its last one has exited."""
        self.pending: dict[AttemptId, socket.socket] = {}
        """The attempts that it has yet to fork, each with its end of the socket to the agent."""
        self.pids: dict[AttemptId, int] = {}
        """The attempts that it has forked."""
        self.first: AttemptId | None = None
        """The attempt whose imports it makes too, as they happen."""
        self.followed: AttemptId | None = None
        """The same, for as long as other attempts wait for those imports."""
        self.follow_until = math.inf
        self._id = os.urandom(8).hex()
        ours, theirs = socket.socketpair()
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        arguments = map(
            str, [theirs.fileno(), os.getpid(), OpenFileLimit.original(), *program.path]
        )
        with theirs, open(log, "ab") as output:
            self._supervisor = subprocess.Popen(
                [sys.executable, *flags, "-c", _BOOT, *arguments],
                cwd=program.launch_folder,
                env=environment | {_ID_VARIABLE: self._id},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # So that Ctrl-C at the terminal reaches the driver alone.
            )
        self.channel = Channel(ours, from_template)

    @property
    def idle(self) -> bool:
        return not (self.pending or self.pids)

    def has_lost_supervisor(self) -> bool:
        return bool(self._supervisor.poll())

    def stop(self) -> None:
        """Have the supervisor kill the template and everything below it."""
        self._supervisor.send_signal(signal.SIGHUP)

    def wait(self) -> None:
        """Return when no process is left. If the supervisor was killed, do its job for it."""
        if self._supervisor.wait():
            while processes.kill_trees(processes.with_variable(_ID_VARIABLE, self._id)):
                pass

    def detached_children(self) -> set[int]:
        """The template's children in other sessions: attempts, and orphans of exited attempts."""
        session = self._supervisor.pid
        return {pid for pid in self._children() if processes.session_of(pid) != session}

    def kill(self, attempts: Set[AttemptId], detached: Set[int]) -> bool:
        """Kill forked attempts and any orphans, and return whether they are all dead.

        `detached` is from `detached_children`, called before the template's messages were last
        read. A process in it that is no known attempt cannot be a new one, so it is an orphan.
        """
        spared = {pid for attempt, pid in self.pids.items() if attempt not in attempts}
        doomed = self._children() & {*detached, *self.pids.values()} - spared
        # A process that died a moment ago may have left new orphans, hence the second listing.
        return not processes.kill(doomed) and self.detached_children() - spared <= doomed

    def _children(self) -> set[int]:
        templates = processes.children(self._supervisor.pid)
        return {pid for template in templates for pid in processes.children(template)}
