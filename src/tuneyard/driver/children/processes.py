"""What workers and services have in common: claims in the core, and processes below a trial."""

import itertools
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from tuneyard.agent.messages import Launch, ProcessExited, ToAgent, ToProcess
from tuneyard.common.notices import Notices
from tuneyard.core.commands import Placed, Refused
from tuneyard.core.events import Event
from tuneyard.core.resources import Share
from tuneyard.engines.base import HandOver
from tuneyard.model.trial import Failure, Progress
from tuneyard.trial.messages import (
    Answer,
    AsService,
    Assignment,
    AsWorker,
    Exit,
    ForDriver,
    ResourceSpec,
    SetShare,
)

Asker = tuple[int, int]
"""A trial and its attempt."""


class Claimant(Protocol):
    def placed(self, shares: list[Share]) -> None: ...

    def refused(self, reason: str) -> None: ...

    def heard(self, helper: int, message: ForDriver) -> None: ...

    def gone(self, gone: ProcessExited) -> None: ...

    def end(self) -> None: ...


@dataclass
class ChildProcesses:
    tell: Callable[[Event], None]
    notices: Notices = field(default_factory=Notices)
    outbox: list[ToAgent | HandOver] = field(default_factory=list)
    claims: dict[int, Claimant] = field(default_factory=dict)
    alive: dict[int, tuple[Claimant, Asker | None]] = field(default_factory=dict)
    """Each process, with the attempt that it cannot outlive."""
    lost: dict[Asker, Failure | None] = field(default_factory=dict)
    """Attempts whose end is no failure of theirs, since a node below them has gone."""
    _numbers: "itertools.count[int]" = field(default_factory=lambda: itertools.count(1))

    def new_claim(self, claimant: Claimant) -> int:
        number = next(self._numbers)
        self.claims[number] = claimant
        return number

    def obey(self, command: Placed | Refused) -> None:
        if isinstance(command, Placed):
            self.claims[command.claim].placed(command.shares)
        else:
            self.claims.pop(command.claim).refused(command.reason)

    def launch(
        self, claimant: Claimant, owner: Asker | None, share: Share, assignment: Assignment
    ) -> int:
        helper = -next(self._numbers)
        self.alive[helper] = claimant, owner
        self.outbox.append(Launch(helper, 0, share, assignment))
        return helper

    def dismiss(self, helper: int, grace: float) -> None:
        self.outbox.append(ToProcess(helper, 0, Exit(), grace))

    def lose(self, attempt: Asker, cause: Failure | None) -> None:
        self.lost[attempt] = cause
        self.outbox.append(ToProcess(*attempt, Exit(), 0))

    def is_anything_below(self, attempt: Asker) -> bool:
        return any(owner == attempt for _, owner in self.alive.values())


def assignment_for(
    role: AsWorker | AsService, folder: str, demand: ResourceSpec, share: Share
) -> Assignment:
    return Assignment(
        trial_id="",
        trial_name="",
        attempt=0,
        folder=folder,
        config=b"",
        checkpoint=None,
        progress=Progress(),
        measured=False,
        share=SetShare(demand.bundles, dict(share.gpus)),
        role=role,
    )


def refusal(error: Exception) -> Answer:
    return Answer(failure=Failure(str(error), pickled=pickle.dumps(error)))
