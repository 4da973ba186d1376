"""An agent's templates: starting them, teaching them, and replacing those that go bad."""

import functools
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from tuneyard.agent import logs
from tuneyard.agent.environment import for_share
from tuneyard.agent.templates.messages import (
    AttemptId,
    Fork,
    Forked,
    FromTemplate,
    Kill,
    Preload,
    Reaped,
    SetProgram,
    UnsafeImport,
    from_template,
)
from tuneyard.common.errors import TuneError
from tuneyard.core.resources import Share
from tuneyard.transport.channel import Channel
from tuneyard.transport.selector import ChannelSelector
from tuneyard.trial.messages import Imported
from tuneyard.trial.program import Program

_BOOT = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from tuneyard.agent.templates import supervisor; supervisor.main()"
)
_MAX_IDLE = 4
_MAX_UNSAFE_IMPORTS = 3


@dataclass(eq=False)
class _Template:
    environment: dict[str, str]
    supervisor: subprocess.Popen[bytes]
    channel: Channel[FromTemplate]
    preloaded_count: int = 0
    """How far down the list of libraries it has been told to import."""
    has_libraries: bool = False
    retired: bool = False
    pending: dict[AttemptId, tuple[Fork, socket.socket]] = field(default_factory=dict)
    forked: set[AttemptId] = field(default_factory=set)

    @property
    def idle(self) -> bool:
        return not (self.pending or self.forked)


class Templates:
    """`on_gone` gets each attempt's exit code, or None if it went down with its template."""

    def __init__(
        self,
        program: Program,
        preload: bool,
        selector: ChannelSelector,
        on_forked: Callable[[AttemptId, int], None],
        on_exited: Callable[[AttemptId, int | None], None],
    ) -> None:
        self._program = program
        self._preload = preload
        self._selector = selector
        self._on_forked = on_forked
        self._on_exited = on_exited
        self._log = os.path.join(os.path.dirname(program.payload), "agent.log")
        self._environment = {
            **os.environ,
            **program.environment,
            "TUNE_ORIG_WORKING_DIR": program.launch_folder,
        }
        self._libraries = dict.fromkeys(program.libraries)
        self._never_preload: set[str] = set()
        self._unsafe_imports = 0
        self._templates: list[_Template] = []

    def learn(self, imported: Imported) -> None:
        self._libraries.update(dict.fromkeys(imported.modules))
        self._never_preload.update(imported.unsafe)

    def fork(self, order: Fork, share: Share, connection: socket.socket) -> None:
        self._fork(order, for_share(share, self._environment), connection)

    def _fork(self, order: Fork, environment: dict[str, str], connection: socket.socket) -> None:
        template = self._template_for(environment)
        # Taught only now, so that no time goes on imports that no trial is left to gain from.
        if self._preload and template.preloaded_count < len(self._libraries):
            modules = list(self._libraries)[template.preloaded_count :]
            modules = [
                name for name in modules if name.partition(".")[0] not in self._never_preload
            ]
            self._selector.send(template.channel, Preload(modules))
            template.preloaded_count, template.has_libraries = len(self._libraries), True
        template.pending[order.attempt] = (order, connection)
        self._selector.send(template.channel, order, fds=[os.dup(connection.fileno())])

    def kill(self, attempt: AttemptId) -> None:
        for template in self._templates:
            if attempt in template.forked or attempt in template.pending:
                self._selector.send(template.channel, Kill(attempt))

    def close(self) -> None:
        """Kill every attempt, and return when nothing of them is left."""
        for template in self._templates:
            template.supervisor.send_signal(signal.SIGHUP)
        while self._templates:
            template = self._templates.pop()
            self._selector.remove(template.channel)
            template.supervisor.wait()
            for _, connection in template.pending.values():
                connection.close()

    def _template_for(self, environment: dict[str, str]) -> _Template:
        usable = [template for template in self._templates if not template.retired]
        for template in usable:
            if template.environment == environment:
                return template
        for template in [template for template in usable if template.idle][:-_MAX_IDLE]:
            self._retire(template)
        return self._start(environment)

    def _start(self, environment: dict[str, str]) -> _Template:
        ours, theirs = socket.socketpair()
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        arguments = [str(theirs.fileno()), str(os.getpid()), *self._program.path]
        with theirs, open(self._log, "ab") as log:
            supervisor = subprocess.Popen(
                [sys.executable, *flags, "-c", _BOOT, *arguments],
                cwd=self._program.launch_folder,
                env=self._environment | environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                # Out of the terminal's reach, so that Ctrl-C goes to the driver alone.
                start_new_session=True,
            )
        template = _Template(environment, supervisor, Channel(ours, from_template))
        self._templates.append(template)
        self._selector.add(template.channel, functools.partial(self._receive, template))
        self._selector.send(template.channel, SetProgram(self._program))
        return template

    def _receive(self, template: _Template) -> None:
        for message in template.channel.receive():
            match message:
                case Forked(attempt, pid):
                    template.pending.pop(attempt)[1].close()
                    template.forked.add(attempt)
                    self._on_forked(attempt, pid)
                case Reaped(attempt, code):
                    self._exited(template, attempt, code)
                case UnsafeImport(module):
                    self._never_preload.add(module.partition(".")[0])
                    self._unsafe_imports += 1
                    self._preload &= self._unsafe_imports <= _MAX_UNSAFE_IMPORTS
                    self._retire(template)
        if template.channel.ended:
            self._clean_up_after(template)
        elif template.retired and template.idle:
            template.supervisor.send_signal(signal.SIGHUP)

    def _exited(self, template: _Template, attempt: AttemptId, code: int | None) -> None:
        template.forked.remove(attempt)
        self._on_exited(attempt, code)

    def _retire(self, template: _Template) -> None:
        """Give it no more work. What it had not yet forked goes to a new one."""
        template.retired = True
        pending, template.pending = template.pending, {}
        for order, connection in pending.values():
            self._fork(order, template.environment, connection)
        if template.idle:
            template.supervisor.send_signal(signal.SIGHUP)

    def _clean_up_after(self, template: _Template) -> None:
        self._selector.remove(template.channel)
        template.supervisor.wait()
        if template.pending and not template.has_libraries and not template.forked:
            output = logs.tail(self._log, 2000).decode(errors="replace")
            raise TuneError(f"Cannot start a process for trials. {self._log} ends:\n{output}")
        self._templates.remove(template)
        if template.pending:
            # It most likely died of an import. In a trial, that will fail just the trial.
            self._preload = False
        for attempt in list(template.forked):
            self._exited(template, attempt, None)
        self._retire(template)
