"""The memory of an attempt that pauses: measuring it, and moving its GPU part to the host."""

import signal
from collections.abc import Callable

from msgspec.structs import replace

from tuneyard.agent.attempt import Attempt
from tuneyard.agent.gpu import unsupported
from tuneyard.agent.gpu.suspender import Suspender, Verdict
from tuneyard.agent.gpu.watcher import CardWatcher
from tuneyard.agent.monitor import Machine, Monitor
from tuneyard.core.lifecycle import Footprint


class Footprints:
    """Each request ends in a call of `on_known` or, if the attempt has been harmed, of `on_lost`.

    That call may come later, from the suspender's `poll`.
    """

    def __init__(
        self,
        machine: Machine,
        cards: CardWatcher,
        monitor: Monitor,
        suspender: Suspender,
        on_known: Callable[[Attempt, Footprint, Verdict], None],
        on_lost: Callable[[Attempt, str], None],
        on_moved: Callable[[], None],
    ) -> None:
        self._machine = machine
        self._cards = cards
        self._monitor = monitor
        self._suspender = suspender
        self._on_known = on_known
        self._on_lost = on_lost
        self._on_moved = on_moved

    def measure(self, attempt: Attempt) -> None:
        """Find how much memory the attempt holds, and whether it can be suspended."""
        footprint, attempt.gpu_pid = self._monitor.footprint(attempt.tracker)

        def probed(verdict: Verdict) -> None:
            self._on_known(attempt, replace(footprint, can_suspend=verdict.worked), verdict)

        if not (footprint.gpu and attempt.gpu_pid):
            self._on_known(attempt, footprint, Verdict(worked=True))
            return
        attempt.tracker.on_gpu, (card,) = footprint.gpu, attempt.tracker.share.gpus
        if cause := unsupported.why(self._machine.cards.get(card), attempt.gpu_pid):
            probed(Verdict(worked=False, cause=cause))
        else:
            self._suspender.probe(card, self._cards.mask([card]), probed)

    def move(self, attempt: Attempt, action: str) -> None:
        """Move the attempt's GPU memory to the host ("suspend") or back ("restore")."""
        tracker = attempt.tracker

        def moved(verdict: Verdict) -> None:
            attempt.signal_if_frozen(signal.SIGSTOP)
            if not verdict.harmless:
                self._on_lost(attempt, f"Could not {action} its GPU memory: {verdict.cause}.")
                return
            tracker.suspended = verdict.worked and action == "suspend"
            host = self._monitor.footprint(tracker)[0].host
            self._on_moved()
            footprint = Footprint(host, tracker.on_gpu, verdict.worked, tracker.suspended)
            self._on_known(attempt, footprint, verdict)

        assert attempt.gpu_pid
        # The NVIDIA driver's threads inside the process do the copying, so it has to run.
        attempt.signal_if_frozen(signal.SIGCONT)
        (card,) = tracker.share.gpus
        self._suspender.move(action, card, self._cards.mask([card]), attempt.gpu_pid, moved)
