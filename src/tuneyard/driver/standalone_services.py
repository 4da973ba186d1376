"""Services that are made outside any experiment. They last for the program."""

import atexit
import contextlib
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from tuneyard.agent.messages import AttemptMessage, ExternalMemory
from tuneyard.core import commands
from tuneyard.core.events import Event, Occupied
from tuneyard.core.machine import Core
from tuneyard.core.resources import Share
from tuneyard.core.state import Rules
from tuneyard.driver import runtime
from tuneyard.driver.capacity import CapacityBalancer, equip
from tuneyard.driver.children.router import ChildRouter
from tuneyard.driver.children.service_requests import ServiceRequests
from tuneyard.engines.base import Capacity, Engine
from tuneyard.trial import service_client
from tuneyard.trial.messages import Answer, ServiceRequest
from tuneyard.trial.program import Program, launch_setting

_TICK = 0.02

_lock = threading.Lock()
_standing: "_Standing | None" = None
_experiments: list[ServiceRequests] = []


def desk() -> ServiceRequests:
    """That of the running experiment, or else the program's own."""
    global _standing
    with _lock:
        if _experiments:
            return _experiments[-1]
        _standing = _standing or _Standing()
        return _standing.desk


@contextlib.contextmanager
def serving(experiment: ServiceRequests) -> Iterator[None]:
    _experiments.append(experiment)
    try:
        yield
    finally:
        _experiments.remove(experiment)
        experiment.close()


def look_up(wanted: ServiceRequest) -> Answer | None:
    if _standing and wanted.scope == "experiment" and _standing.knows(wanted):
        return _standing.desk.ask(wanted)
    return None


def shares() -> list[Share]:
    known = list(_standing.nesting.services.known.values()) if _standing else []
    return [each.share for each in known if each.share]


def shut_down() -> None:
    global _standing
    with _lock:
        standing, _standing = _standing, None
    if standing:
        standing.close()


class _Standing:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._engine = runtime.make_engine()
        self._core = Core(Rules())
        equip(self._core, self._engine)
        self._supply = CapacityBalancer(self._engine, self._core)
        self._folder = tempfile.mkdtemp(
            prefix=".tuneyard-services-", dir=_shared_folder(self._engine)
        )
        # Always the same run, so that a restored config's handle finds what the script makes again.
        self.nesting = ChildRouter(
            self._core, self._tell, Path(self._folder), "program", lambda wanted: None
        )
        self.desk = ServiceRequests(self._folder, self.nesting)
        (payload := Path(self._folder, "empty")).touch()
        self._engine.start(Program(payload=str(payload), **launch_setting()))
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._loop, name="tuneyard-services", daemon=True)
        self._thread.start()

    def knows(self, wanted: ServiceRequest) -> bool:
        known = self.nesting.services.known.get((wanted.name, None))
        return known is not None and (not known.epitaph or known.record.instance == wanted.instance)

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._closing.set()
            self._thread.join()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _loop(self) -> None:
        try:
            while not self._closing.is_set():
                self.desk.attend()
                for event in self._supply.balance([]) if self._supply.is_due() else ():
                    self._tell(event)
                self._obey(self._core.decide())
                self._supply.dispatch(self.nesting.helpers)
                for message in self._engine.poll(_TICK):
                    if isinstance(message, ExternalMemory):
                        self._tell(Occupied(message.share))
                    elif isinstance(message, Capacity):
                        self._tell(message.event)
                    elif isinstance(message, AttemptMessage):
                        self.nesting.hear_helper(message)
        finally:
            self.desk.close()
            self._engine.close()

    def _tell(self, event: Event) -> None:
        self._obey(self._core.handle(event))

    def _obey(self, orders: list[commands.Command]) -> None:
        for order in orders:
            assert isinstance(order, commands.Placed | commands.Refused | commands.Displaced)
            self.nesting.obey(order)


def _shared_folder(engine: Engine) -> str | None:
    """There is no storage_path yet. The home is the likeliest to be on every node."""
    return os.path.expanduser("~") if engine.is_remote else None


service_client.in_driver = desk
atexit.register(shut_down)
