"""An agent's templates: which one forks an attempt, what they preload, and replacing them."""

import functools
import math
import os
import signal
import socket
import time
from collections.abc import Callable, Set

from tuneyard.agent import logs
from tuneyard.agent.templates.handle import TemplateHandle
from tuneyard.agent.templates.messages import (
    AttemptId,
    Declined,
    Fork,
    Forked,
    Preload,
    Preloaded,
    Reaped,
    SetProgram,
    UnsafeImport,
)
from tuneyard.common.errors import TuneError
from tuneyard.system import sockets
from tuneyard.transport.selector import ChannelSelector
from tuneyard.trial.messages import Imported, Importing
from tuneyard.trial.program import Program

_MAX_IDLE = 4
_IMPORT_GAP = 0.05
"""Seconds without an import, after which a template's first attempt is taken to be under way."""
_MAX_UNSAFE_IMPORTS = 3
"""Each one costs a new template, so after this many the trials import their own libraries."""


class Templates:
    """Starts and ends the attempts' processes, with one template for each environment in use.

    `on_forked` gets an attempt's pid. `on_exited` gets its exit code once all of its processes
    have exited, or None if it died with its template. `on_lost` comes first if preloading
    is to blame for that.
    """

    def __init__(
        self,
        program: Program,
        preload: bool,
        selector: ChannelSelector,
        on_forked: Callable[[AttemptId, int], None],
        on_lost: Callable[[AttemptId, str], None],
        on_exited: Callable[[AttemptId, int | None], None],
    ) -> None:
        self._program = program
        self._preload = preload
        self._selector = selector
        self._on_forked = on_forked
        self._on_lost = on_lost
        self._on_exited = on_exited
        self._log = os.path.join(os.path.dirname(program.payload), "agent.log")
        self.environment = {
            **os.environ,
            **program.environment,
            "TUNE_ORIG_WORKING_DIR": program.launch_folder,
        }
        self._libraries = dict.fromkeys(program.libraries)
        self._never_preload: set[str] = set()
        self._unsafe_imports = 0
        self._templates: list[TemplateHandle] = []
        self._own_variables: dict[AttemptId, dict[str, str]] = {}

    def start(self, for_imports: dict[str, str]) -> None:
        """Start a template before an attempt needs it."""
        self._template_for(self.environment | for_imports)

    def set_program(self, program: Program) -> None:
        self._program = program
        self._libraries = dict.fromkeys(program.libraries)

    def learn(self, imported: Imported) -> None:
        """Note what a trial has imported, to preload it for later trials."""
        self._libraries.update(dict.fromkeys(imported.modules))
        self._never_preload.update(imported.unsafe)

    def follow(self, attempt: AttemptId, importing: Importing) -> None:
        """Have the attempt's template import a library at the same time.

        Forks wait meanwhile, or each would import it too. So the import's time is spent only once.
        """
        for template in self._templates:
            if importing.module and attempt == template.first:
                self._libraries.setdefault(importing.module)
                self._send_preloads(template)
            if attempt == template.followed:
                gap = math.inf if importing.module else _IMPORT_GAP
                template.follow_until = time.monotonic() + gap

    def stop_following(self, attempt: AttemptId) -> None:
        """It is past its imports, so the forks that have waited for those can be made."""
        for template in self._templates:
            if template.followed == attempt:
                template.followed = None
                for waiting in [each for each in template.pending if each != attempt]:
                    self._send_fork(template, waiting)

    def stop_following_quiet_ones(self) -> None:
        """An attempt that has made no import for a while is taken to be past them."""
        for template in self._templates:
            if template.followed and time.monotonic() > template.follow_until:
                self.stop_following(template.followed)

    @property
    def are_following(self) -> bool:
        return any(template.followed for template in self._templates)

    def fork(
        self,
        attempt: AttemptId,
        for_imports: dict[str, str],
        own: dict[str, str],
        connection: socket.socket,
    ) -> None:
        """Variables `for_imports` choose the template. Its `own` do if an import reads them."""
        self._own_variables[attempt] = own
        self._fork(attempt, self.environment | for_imports, connection)

    def kill(self, attempts: Set[AttemptId]) -> None:
        """Kill these attempts. Call this again until `on_exited` has been called for each.

        It needs no help from the templates, because one may be in an import for minutes.
        """
        for template in list(self._templates):
            if not attempts.isdisjoint([*template.pending, *template.pids]):
                self._kill(template, attempts)

    def check_supervisors(self) -> None:
        """End each template whose supervisor was killed, since nothing would clean up after it."""
        for template in list(self._templates):
            if template.has_lost_supervisor():
                template.wait()  # Its channel closes then, and `_receive` does the rest.

    def close(self) -> None:
        """Kill every attempt, and return when none of their processes is left."""
        for template in self._templates:
            template.stop()
        while self._templates:
            template = self._templates.pop()
            self._selector.remove(template.channel)
            template.wait()
            for connection in template.pending.values():
                connection.close()

    def _fork(
        self, attempt: AttemptId, environment: dict[str, str], connection: socket.socket
    ) -> None:
        template = self._template_for(environment)
        template.pending[attempt] = connection
        if not template.has_program:
            template.has_program = True
            self._selector.send(template.channel, SetProgram(self._program))
        if template.followed is None:
            if self._preload and self._program.follows_imports and not template.first:
                template.followed = template.first = attempt
            self._send_fork(template, attempt)

    def _send_fork(self, template: TemplateHandle, attempt: AttemptId) -> None:
        # Preloading waits until a trial needs it, so that no time is spent after the last trial.
        self._send_preloads(template)
        order = Fork(attempt, self._own_variables[attempt], template.followed == attempt)
        fd = os.dup(template.pending[attempt].fileno())
        self._selector.send(template.channel, order, fds=[fd])

    def _send_preloads(self, template: TemplateHandle) -> None:
        if self._preload and template.preloaded_count < len(self._libraries):
            new = list(self._libraries)[template.preloaded_count :]
            modules = [name for name in new if name.partition(".")[0] not in self._never_preload]
            self._selector.send(template.channel, Preload(modules))
            template.preloaded_count = len(self._libraries)
            template.unanswered_preloads += 1

    def _kill(self, template: TemplateHandle, attempts: Set[AttemptId]) -> None:
        for attempt in template.pending.keys() & attempts:
            # If it is forked after all, it finds no assignment and exits.
            sockets.discard_received(template.pending[attempt])
        detached = template.detached_children()
        self._receive(template)
        ended = template.pending.keys() & attempts
        if (forked := template.pids.keys() & attempts) and template.kill(forked, detached):
            ended |= forked
        for attempt in ended:
            self._exited(template, attempt, -signal.SIGKILL)

    def _template_for(self, environment: dict[str, str]) -> TemplateHandle:
        usable = [template for template in self._templates if not template.retired]
        for template in usable:
            if template.environment == environment:
                return template
        for template in [template for template in usable if template.idle][:-_MAX_IDLE]:
            template.retired = True
            template.stop()
        template = TemplateHandle(self._program, environment, self._log)
        self._templates.append(template)
        self._selector.add(template.channel, functools.partial(self._receive, template))
        return template

    def _receive(self, template: TemplateHandle) -> None:
        # A message about an attempt that is not listed is late: `_kill` has already ended it.
        for message in template.channel.receive():
            match message:
                case Forked(attempt, pid) if attempt in template.pending:
                    template.pending.pop(attempt).close()
                    template.pids[attempt] = pid
                    self._on_forked(attempt, pid)
                case Declined(attempt, variables) if attempt in template.pending:
                    self.stop_following(attempt)
                    environment = template.environment | variables
                    self._fork(attempt, environment, template.pending.pop(attempt))
                case Reaped(attempt, code) if (
                    attempt in template.pids or attempt in template.pending
                ):
                    self._exited(template, attempt, code)
                case Preloaded():
                    template.unanswered_preloads -= 1
                case UnsafeImport(module):
                    self._never_preload.add(module.partition(".")[0])
                    self._unsafe_imports += 1
                    self._preload &= self._unsafe_imports <= _MAX_UNSAFE_IMPORTS
                    template.retired = True
        if template.channel.ended:
            self._clean_up_after(template)
        elif template.retired and template.idle:
            template.stop()

    def _exited(self, template: TemplateHandle, attempt: AttemptId, code: int | None) -> None:
        self.stop_following(attempt)
        del self._own_variables[attempt]
        template.pids.pop(attempt, None)
        if connection := template.pending.pop(attempt, None):
            connection.close()
        self._on_exited(attempt, code)

    def _clean_up_after(self, template: TemplateHandle) -> None:
        """A template has ended. Its attempts ended with it, and the pending ones need another."""
        self._selector.remove(template.channel)
        template.wait()
        if template.pending and not (template.preloaded_count or template.pids):
            output = logs.tail(self._log, 2000).decode(errors="replace")
            raise TuneError(f"Cannot start a process for trials. {self._log} ends:\n{output}")
        self._templates.remove(template)
        template.followed = None
        if template.unanswered_preloads and not template.retired:
            # An import is the likely cause. Made in a trial, it will fail only that trial.
            self._preload = False
            for attempt in template.pids:
                self._on_lost(attempt, "The template that it was forked from died in an import.")
        for attempt in list(template.pids):
            self._exited(template, attempt, None)
        for attempt in list(template.pending):
            self._fork(attempt, template.environment, template.pending.pop(attempt))
