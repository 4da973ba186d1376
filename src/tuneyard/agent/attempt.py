"""What an agent knows about one attempt, and how it explains the attempt's exit."""

import math
import signal
from dataclasses import dataclass, field

from tuneyard.agent import logs
from tuneyard.agent.logs import LogFollower
from tuneyard.agent.messages import Printed, ProcessExited
from tuneyard.agent.monitor import UsageTracker
from tuneyard.agent.templates.messages import AttemptId
from tuneyard.core.lifecycle import Outcome
from tuneyard.core.resources import MEMORY
from tuneyard.model.trial import Failure
from tuneyard.system import processes
from tuneyard.system.memory import oom_kills
from tuneyard.transport.channel import Channel
from tuneyard.trial.messages import AsService, AsWorker, Ended, FromTrial, ToTrial


@dataclass(slots=True, eq=False)
class Attempt:
    """One run of a trial, a worker or a service."""

    id: AttemptId
    folder: str
    logs: list[str]
    tracker: UsageTracker
    earlier_oom_kills: int
    """The kernel's count of out-of-memory kills when the attempt was launched."""
    visible_gpus: list[str]
    role: AsWorker | AsService | None
    process_id: AttemptId
    """The attempt for which its process was forked. It is another if the process is reused."""
    name: str = ""
    """What the console calls it."""
    followers: list[LogFollower] = field(default_factory=list)
    channel: Channel[FromTrial] | None = None
    """None while the attempt is in the start queue."""
    mask: dict[str, str] = field(default_factory=dict)
    """The variables by which it sees its `visible_gpus`, once it has started."""
    unsent: list[ToTrial] = field(default_factory=list)
    """Messages for it that wait for its channel."""
    unprocessed: list[FromTrial] = field(default_factory=list)
    """Messages from it that wait until it is no longer frozen."""
    awaits_driver: bool = False
    """Its last message to the driver has had no answer yet."""
    ended: Ended | None = None
    deadline: float = math.inf
    """When to kill it, on the monotonic clock."""
    next_sample: float = 0.0
    is_parked: bool = False
    """It has been measured for a pause, and has had no order since."""
    frozen: bool = False
    """Its processes have been stopped with SIGSTOP."""
    waiting_since: float = math.inf
    """When the trial of a command sent a report that has yet to be answered."""
    command_frozen: bool = False
    """The command has been stopped with SIGSTOP, so that it waits as its trial does."""
    resizing: bool = False
    """It has been given a new share, and has yet to confirm that."""
    gpu_pid: int | None = None
    """The one process whose GPU memory can be suspended, if there is one."""
    lost_because: str = ""
    """Why it ends through no fault of its own, if it does."""

    @property
    def is_trial(self) -> bool:
        return self.id[0] >= 0

    def can_reuse(self) -> bool:
        """Whether it can run in the process of an earlier trial with the same share."""
        return self.is_trial and not self.tracker.measured

    def shares_card_with(self, other: "Attempt") -> bool:
        return not self.tracker.share.gpus.keys().isdisjoint(other.tracker.share.gpus)

    def signal_if_frozen(self, number: int) -> None:
        if self.frozen and self.tracker.pid:
            processes.signal_tree(self.tracker.pid, number)
        elif self.command_frozen and self.tracker.pid:
            for child in processes.children(self.tracker.pid):
                processes.signal_tree(child, number)

    def freeze_command(self) -> None:
        if self.waiting_since < math.inf and not (self.frozen or self.command_frozen):
            self.command_frozen = True
            self.signal_if_frozen(signal.SIGSTOP)

    def thaw_command(self) -> None:
        if self.command_frozen and not self.frozen:
            self.signal_if_frozen(signal.SIGCONT)
        self.waiting_since, self.command_frozen = math.inf, False

    def new_output(self, is_last: bool = False) -> list[Printed]:
        read = (follower.read(is_last) for follower in self.followers)
        return [Printed(*self.id, self.name, *each) for each in read if any(each)]

    def exit_message(self, code: int | None) -> ProcessExited:
        """Tell the driver how the attempt ended. `code` is None if it died with its template."""
        peaks = self.tracker.peaks
        if self.lost_because:
            return ProcessExited(*self.id, Outcome.LOST, Failure(self.lost_because))
        if ended := self.ended:
            return ProcessExited(*self.id, ended.outcome, ended.failure, peaks, ended.ran_out_of)
        if code == 0:
            return ProcessExited(*self.id, Outcome.RETURNED, None, peaks)
        orphaned = "was killed, because the template that it was forked from died"
        summary = f"The trial's process {processes.describe_exit(code) if code else orphaned}."
        output = logs.last_words(self.logs[-1])
        failure = Failure(summary, f"{summary} Its log ends:\n{output}" if output else summary)
        by_kernel = code == -signal.SIGKILL and self.deadline == math.inf and self.tracker.measured
        ran_out = MEMORY if by_kernel and oom_kills() > self.earlier_oom_kills else None
        return ProcessExited(*self.id, Outcome.DIED, failure, peaks, ran_out)

    def has_yet_to_start_cuda(self) -> bool:
        """Until it does, the numbers in its mask can still come to mean other cards."""
        tracker = self.tracker
        has_started = tracker.suspended or any(map(processes.uses_cuda, tracker.process_tree()))
        return not (has_started or self.ended)

    def has_failed(self, code: int | None) -> bool:
        """Whether it has raised an error, or has died without being told to."""
        return bool(self.ended.failure if self.ended else code and self.deadline == math.inf)

    def was_terminated(self, code: int | None) -> bool:
        """Whether SIGTERM ended it, directly or through a handler of the user's."""
        return code == -signal.SIGTERM or bool(self.ended and self.ended.terminated)
