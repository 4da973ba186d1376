"""Where code in the driver's own process asks for services."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from tuneyard.common.errors import ServiceError
from tuneyard.driver.children.router import ChildRouter
from tuneyard.trial.messages import Answer, ServiceRequest


class ServiceRequests:
    """A `Directory` in front of a loop. `pump` is for callbacks, which run on the loop's thread."""

    def __init__(
        self, folder: str, nesting: ChildRouter, pump: Callable[[], bool] | None = None
    ) -> None:
        self.folder = folder
        self._services, self._shared = nesting.services, nesting.shared
        self._pump = pump
        self._thread = threading.current_thread() if pump else None
        self._requests: queue.SimpleQueue[tuple[ServiceRequest, Future[Answer]]] = (
            queue.SimpleQueue()
        )
        self._closed = threading.Event()

    def ask(self, wanted: ServiceRequest) -> Answer:
        if answer := self._shared(wanted):
            return answer
        future: Future[Answer] = Future()
        self._requests.put((wanted, future))
        on_loop = self._pump and threading.current_thread() is self._thread
        while not (future.done() or self._closed.is_set()):
            if not on_loop:
                wait([future], 0.1)
            elif not ((self._pump and self._pump()) or future.done()):
                raise ServiceError(
                    f"There is no room for the service {wanted.name!r} now, and a callback cannot "
                    "wait for trials to move. It will start when they have; or make it in setup()."
                )
        if not future.done():
            raise ServiceError(f"The experiment ended before the service {wanted.name!r} started.")
        return future.result()

    def attend(self) -> None:
        """Call from the loop."""
        while not self._requests.empty():
            wanted, future = self._requests.get()
            self._services.ask(wanted, None, future.set_result)

    def close(self) -> None:
        self._closed.set()
