"""What becomes of a node's attempts when one of its cards is lost."""

import math
import socket
from collections.abc import Callable, Collection

from tuneyard.agent.attempt import Attempt
from tuneyard.agent.gpu.watcher import CardWatcher, label
from tuneyard.agent.idle import IdleProcesses
from tuneyard.agent.messages import AgentWarning, CardsLost, FromAgent

STUCK_AFTER = 10.0
"""Seconds for a process on a lost card to exit, once it has been killed."""


class LostCards:
    """Ends the attempts that a lost card affects, as no fault of theirs, and tells the driver."""

    def __init__(
        self,
        node: str,
        cards: CardWatcher,
        attempts: Collection[Attempt],
        idle: IdleProcesses,
        on_lost: Callable[[Attempt, str], None],
    ) -> None:
        """`attempts` is a live view of the agent's."""
        self._node = node
        self._cards = cards
        self._attempts = attempts
        self._idle = idle
        self._on_lost = on_lost

    def check(self, failed: Attempt | None = None) -> list[FromAgent]:
        """`failed` has just exited, and is excused if a card is to blame."""
        new = self._cards.find_lost(after_failure=failed is not None)
        attempts = [*(self._attempts if new else ()), *([failed] if failed else ())]
        news: list[FromAgent] = []
        for card, error in new.items():
            text = f"{label(card)} on {socket.gethostname()} is lost, and gets no more trials."
            news.append(AgentWarning(f"{text} NVML says: {error}."))
        if new:
            self._idle.dismiss_overdue(math.inf)  # Their masks may now mean other cards.
            in_use = any(new.keys() & attempt.tracker.share.gpus for attempt in attempts)
            news.append(CardsLost(self._node, [*self._cards.lost], in_use))
        for attempt in attempts:
            why = self._cards.why_lost(attempt.tracker.share.gpus)
            if not why and (attempt is failed or attempt.has_yet_to_start_cuda()):
                why = self._cards.why_outdated(attempt.mask, attempt.visible_gpus)
            attempt.lost_because = attempt.lost_because or why
            if why and attempt is not failed:
                self._on_lost(attempt, attempt.lost_because)
        return news

    def stuck(self, now: float) -> list[Attempt]:
        """A killed process may never leave a lost card's driver, but it runs no more code."""
        suspects = self._attempts if self._cards.lost else ()
        return [a for a in suspects if a.lost_because and now > a.deadline + STUCK_AFTER]
