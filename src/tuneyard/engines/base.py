"""What the driver asks of an engine."""

from typing import Protocol

from tuneyard.core.resources import Grant
from tuneyard.node.messages import FromAgent, ToAgent
from tuneyard.worker.program import Program


class Engine(Protocol):
    def grants(self) -> list[Grant]:
        """The capacity that is there from the start."""

    def start(self, program: Program) -> None: ...

    def send(self, message: ToAgent) -> None: ...

    def poll(self, timeout: float) -> list[FromAgent]:
        """What the agents have said. It may return early, with nothing."""

    def close(self) -> list[FromAgent]:
        """End every attempt, wait until they are gone, and say so. Harmless to repeat."""
