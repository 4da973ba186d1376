"""One trial's workers, from its request until the last of them has gone."""

from collections import Counter

from msgspec.structs import replace

from tuneyard.agent.messages import ProcessExited, ToProcess
from tuneyard.common.errors import TuneError
from tuneyard.core.events import Claimed, Released
from tuneyard.core.lifecycle import Outcome, Purpose
from tuneyard.core.resources import Share
from tuneyard.driver.children.processes import ChildProcesses, assignment_for, refusal
from tuneyard.driver.orders import BUSY_GRACE, UNWIND_GRACE
from tuneyard.engines.base import HandOver
from tuneyard.model.trial import Failure, Trial
from tuneyard.trial.messages import (
    Answer,
    AsWorker,
    ForDriver,
    WorkerExited,
    WorkerMessage,
    WorkerReported,
    WorkersRequest,
)


class WorkerGroup:
    def __init__(self, helpers: ChildProcesses, trial: Trial, wanted: WorkersRequest) -> None:
        self.owner = trial.number, trial.attempt
        self.answer: Answer | None = None
        """What the trial is to hear, once the core lets it go on."""
        self._helpers = helpers
        self._trial = trial
        self._wanted = wanted
        self._ranks: dict[int, int] = {}
        self._by_rank: list[int] = []
        self._in_report: set[int] = set()
        self._ending = False
        self._claim = helpers.new_claim(self)

    def ask(self) -> None:
        requests = tuple(demand.request for demand in self._wanted.demands)
        self._helpers.tell(Claimed(self._claim, Purpose.WORKERS, requests, self.owner))

    def placed(self, shares: list[Share]) -> None:
        if self._wanted.folder is None:
            self._helpers.outbox += [
                HandOver(self._claim, shares),
                ToProcess(*self.owner, Answer()),
            ]
            return
        trial, checkpoint = self._trial, self._trial.checkpoint
        sizes, seen = Counter(share.node for share in shares), Counter[str]()
        for rank, (demand, share) in enumerate(zip(self._wanted.demands, shares, strict=True)):
            role = AsWorker(
                rank, len(shares), seen[share.node], sizes[share.node], self._wanted.folder
            )
            seen[share.node] += 1
            assignment = replace(
                assignment_for(role, trial.path, demand, share),
                trial_id=trial.trial_id,
                trial_name=trial.name,
                checkpoint=checkpoint.path if checkpoint else None,
            )
            self._by_rank.append(self._helpers.launch(self, self.owner, share, assignment))
            self._ranks[self._by_rank[-1]] = rank

    def refused(self, reason: str) -> None:
        self.answer = refusal(
            TuneError(
                f"The group of {len(self._wanted.demands)} workers of {self._trial} can never run: "
                f"{reason}. Lower num_workers, or ask for less for each."
            )
        )

    def deliver(self, mail: WorkerMessage) -> None:
        self._in_report.discard(mail.rank)
        self._helpers.outbox.append(ToProcess(self._by_rank[mail.rank], 0, mail))

    def heard(self, helper: int, message: ForDriver) -> None:
        if isinstance(message, WorkerMessage):
            if isinstance(message.body, WorkerReported):
                self._in_report.add(message.rank)
            self._helpers.outbox.append(ToProcess(*self.owner, message))

    def gone(self, gone: ProcessExited) -> None:
        rank = self._ranks.pop(gone.trial)
        if gone.outcome is Outcome.LOST and not self._ending:
            self._helpers.lose(self.owner, gone.failure)
        failure = None
        if gone.outcome is Outcome.RAISED or not (self._ending or gone.outcome is Outcome.RETURNED):
            failure = gone.failure or Failure("The worker was ended.")
        self.heard(gone.trial, WorkerMessage(rank, WorkerExited(failure)))
        self._release_if_done()

    def end(self) -> None:
        if not self._ending:
            self._ending = True
            for helper, rank in self._ranks.items():
                self._helpers.dismiss(
                    helper, UNWIND_GRACE if rank in self._in_report else BUSY_GRACE
                )
            self._release_if_done()

    def _release_if_done(self) -> None:
        if self._ending and not self._ranks:
            self.answer = self.answer or Answer()
            self._helpers.claims.pop(self._claim, None)
            if self._wanted.folder is None:
                self._helpers.outbox.append(HandOver(self._claim, []))
            self._helpers.tell(Released(self._claim))
