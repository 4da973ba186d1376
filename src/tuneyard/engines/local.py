"""The local engine: trials run on this machine, under an agent in the driver's own process."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from tuneyard.agent.agent import Agent
from tuneyard.agent.gpu import discovery
from tuneyard.agent.messages import ExternalMemory, ToAgent
from tuneyard.agent.monitor import Machine
from tuneyard.common.placement import to_units
from tuneyard.core.resources import CPU, MEMORY, WHOLE, Grant, Share
from tuneyard.engines.base import Engine, FromEngine
from tuneyard.system import hardware
from tuneyard.trial.program import Program

_NODE = "local"


@dataclass
class LocalEngine(Engine):
    """Grants the whole machine at once. An amount that is left as None is detected."""

    cpus: float | None = None
    gpus: int | None = None
    memory: int | None = None
    custom: Mapping[str, float] = field(default_factory=dict)
    preload: bool = True
    wait_for_memory: bool = True
    _agent: Agent | None = field(default=None, init=False)
    _set_aside: list[Share] = field(default_factory=list, init=False)
    _machine: Machine = field(init=False)

    def set_aside(self, share: Share) -> None:
        self._set_aside.append(share)

    def grants(self) -> list[Grant]:
        amounts = {
            CPU: hardware.cpus() if self.cpus is None else self.cpus,
            MEMORY: hardware.memory() if self.memory is None else self.memory,
            **self.custom,
        }
        cards = discovery.discover(self.gpus)
        self._machine = Machine(_NODE, int(amounts[MEMORY]), {card.id: card.uuid for card in cards})
        units = {name: to_units(name, amount) for name, amount in amounts.items()}
        rest = self._without_set_aside(Share(_NODE, units, {card.id: WHOLE for card in cards}))
        exclusive = frozenset(card.id for card in cards if card.exclusive)
        return [Grant(_NODE, rest.amounts, rest.gpus, exclusive)]

    def warm_up(self, program: Program, share: Share) -> None:
        self._agent = Agent(program, self._machine, self.preload)
        self._agent.start_template(share)

    def start(self, program: Program) -> None:
        self._agent = self._agent or Agent(program, self._machine, self.preload)
        self._agent.set_program(program)

    def send(self, message: ToAgent) -> None:
        if self._agent:
            self._agent.handle(message)

    def poll(self, timeout: float) -> list[FromEngine]:
        messages: list[FromEngine] = []
        for message in self._agent.poll(timeout) if self._agent else ():
            if not isinstance(message, ExternalMemory):
                messages.append(message)
            elif self.wait_for_memory:
                messages.append(ExternalMemory(self._without_set_aside(message.share)))
        return messages

    def close(self) -> None:
        agent, self._agent = self._agent, None
        if agent:
            agent.close()

    def _without_set_aside(self, share: Share) -> Share:
        return functools.reduce(Share.beyond, self._set_aside, share)
