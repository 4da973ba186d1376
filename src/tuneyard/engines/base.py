"""What the driver asks of an engine."""

from typing import Protocol

from tuneyard.core.resources import Grant, Share
from tuneyard.node.messages import FromAgent, ToAgent
from tuneyard.worker.program import Program


class Engine(Protocol):
    def set_aside(self, share: Share) -> None:
        """Leave out of the grants what this program holds through another engine of this kind."""

    def grants(self) -> list[Grant]:
        """The capacity that is there from the start."""

    def start(self, program: Program) -> None: ...

    def send(self, message: ToAgent) -> None: ...

    def poll(self, timeout: float) -> list[FromAgent]:
        """What the agents have said. It may return early, with nothing."""

    def close(self) -> list[FromAgent]:
        """End every attempt, wait until they are gone, and say so. Harmless to repeat."""
