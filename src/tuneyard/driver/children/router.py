"""Routing between trials, their workers, the services and the core."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from tuneyard.agent.messages import FromAgent, FromProcess, ProcessExited, ToProcess
from tuneyard.core import commands
from tuneyard.core.events import Event
from tuneyard.core.machine import Core
from tuneyard.driver.children.processes import Asker, ChildProcesses
from tuneyard.driver.children.services import Service, Services
from tuneyard.driver.children.worker_group import WorkerGroup
from tuneyard.model.trial import Trial
from tuneyard.trial.messages import (
    Answer,
    ServiceRequest,
    StopWorkers,
    WorkerMessage,
    WorkersRequest,
)


class ChildRouter:
    def __init__(
        self,
        core: Core,
        tell: Callable[[Event], None],
        folder: Path,
        run: str,
        shared: Callable[[ServiceRequest], Answer | None],
    ) -> None:
        """`shared` looks among the services that outlast the experiment."""
        self.helpers = ChildProcesses(tell)
        self.services = Services(self.helpers, folder, run)
        self._core = core
        self._crews: dict[Asker, WorkerGroup] = {}
        self._held: defaultdict[Asker, list[ToProcess]] = defaultdict(list)
        """Answers that must wait until the core lets their attempt go on."""
        self._blocked: set[Asker] = set()
        self._exits: dict[Asker, ProcessExited] = {}
        self.shared = shared

    def hear_trial(
        self, trial: Trial, message: WorkersRequest | StopWorkers | WorkerMessage | ServiceRequest
    ) -> None:
        attempt = trial.number, trial.attempt
        match message:
            case WorkersRequest():
                crew = self._crews[attempt] = WorkerGroup(self.helpers, trial, message)
                crew.ask()
            case WorkerMessage():
                self._crews[attempt].deliver(message)
            case StopWorkers():
                self._crews[attempt].end()
            case ServiceRequest():
                self._want(message, attempt, attempt)

    def hear_helper(self, message: FromAgent) -> ProcessExited | None:
        """Return a trial's exit, if that was kept back until this process had gone."""
        if isinstance(message, FromProcess):
            claimant, owner = self.helpers.alive[message.trial]
            if isinstance(message.message, ServiceRequest):
                self._want(message.message, (message.trial, 0), owner)
            else:
                claimant.heard(message.trial, message.message)
        elif isinstance(message, ProcessExited):
            claimant, owner = self.helpers.alive.pop(message.trial)
            claimant.gone(message)
            if owner and not self.helpers.is_anything_below(owner):
                return self._exits.pop(owner, None)
        return None

    def obey(
        self, command: commands.Placed | commands.Refused | commands.Displaced | commands.Answer
    ) -> None:
        if isinstance(command, commands.Displaced):
            service = self.helpers.claims[command.claim]
            assert isinstance(service, Service)
            service.displace()
            return
        if not isinstance(command, commands.Answer):
            self.helpers.obey(command)
            return
        attempt = command.trial, command.attempt
        self._blocked.discard(attempt)
        self.helpers.outbox += self._held.pop(attempt, ())
        if (crew := self._crews.get(attempt)) and crew.answer:
            self.helpers.outbox.append(ToProcess(*attempt, crew.answer))
            del self._crews[attempt]

    def is_service(self, helper: int) -> bool:
        """Whether it is the process of a service that lasts for the experiment."""
        return helper in self.helpers.alive and self.helpers.alive[helper][1] is None

    def end_workers(self, attempt: Asker) -> None:
        if crew := self._crews.pop(attempt, None):
            crew.end()

    def keeps_back(self, gone: ProcessExited) -> bool:
        """End all that is below an attempt that has exited, and say whether that takes a while."""
        attempt = gone.trial, gone.attempt
        self.end_workers(attempt)
        self.services.end(attempt)
        self._blocked.discard(attempt)
        self._held.pop(attempt, None)
        if self.helpers.is_anything_below(attempt):
            self._exits[attempt] = gone
        return attempt in self._exits

    def _want(self, wanted: ServiceRequest, caller: tuple[int, int], asker: Asker | None) -> None:
        def reply(answer: Answer) -> None:
            held = asker in self._blocked
            (self._held[asker] if asker and held else self.helpers.outbox).append(
                ToProcess(*caller, answer)
            )

        if answer := self.shared(wanted):
            reply(answer)
        elif asker is None:
            self.services.ask(wanted, None, reply)
        elif self._core.expects(*asker):
            # Marked beforehand, since the core may answer at once.
            was_blocked = asker in self._blocked
            self._blocked.add(asker)
            if not (self.services.ask(wanted, asker, reply) or was_blocked):
                self._blocked.discard(asker)
                self.helpers.outbox += self._held.pop(asker, ())
