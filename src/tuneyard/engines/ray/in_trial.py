"""Ray inside a trial: Ray Train's workers, and tasks and actors.

A trial connects to Ray as a separate job, so Ray removes its tasks, actors and placement groups
when its process ends. Every use of Ray Train's internals is in this module.
"""

import contextlib
import functools
import json
import math
import os
import queue
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tuneyard.common import pickling
from tuneyard.common.lazy import after_import
from tuneyard.core.resources import CPU
from tuneyard.system import sockets
from tuneyard.transport import wire
from tuneyard.trial.messages import StopWorkers, TrialWarning, WorkersRequest
from tuneyard.trial.resources import as_resource_spec
from tuneyard.trial.session import Session

JOB_VARIABLE = "TUNEYARD_RAY_JOB"

_LEND_CPU_AFTER = 1.0
_WARN_AFTER = 10.0


def install() -> None:
    after_import("ray", _wrap_init)
    after_import("ray", _wrap_get)
    after_import("ray.train.v2.api.data_parallel_trainer", _wrap_fit)


def teach_pickling() -> None:
    """Let a trainable refer to the driver's actors and objects."""
    import ray

    for kind in (ray.actor.ActorHandle, ray.ObjectRef):
        pickling.REDUCERS[kind] = lambda value: (_load, (ray.cloudpickle.dumps(value),))


@functools.cache
def report_socket() -> str:
    """The name of the socket on which Ray Train's controller sends results to this trial."""
    return f"tuneyard-{os.urandom(16).hex()}"


def _load(pickled: bytes) -> Any:
    import ray

    if not ray.is_initialized():
        if Session.current is None:
            return None  # Results are being read, long after that cluster.
        ray.init()
    return ray.cloudpickle.loads(pickled)


@contextlib.contextmanager
def _reserved_for_ray(session: Session, bundles: Sequence[dict[str, float]]) -> Iterator[None]:
    """Reserve resources as `run_workers` does, and let Ray start its own processes on them."""
    with session.exclusive("Ray"):
        answer = session.ask(WorkersRequest([as_resource_spec(bundle) for bundle in bundles], None))
        if answer.failure:
            raise answer.failure.exception()
        session.has_workers = True
        try:
            yield
        finally:
            if not session.dismissed:
                session.ask(StopWorkers())
            session.has_workers = False


def _own_session() -> Session | None:
    """The session, if this is a trial's main thread and it is free to ask for resources."""
    session = Session.current
    on_main = threading.current_thread() is threading.main_thread()
    if session and on_main and session.pid == os.getpid() and session.assignment.role is None:
        return None if session.has_workers or session.dismissed else session
    return None


def _wrap_init(ray: Any) -> None:
    """Make `ray.init` join the driver's cluster. Ray also calls it by itself on first use."""
    job, init = json.loads(os.environ[JOB_VARIABLE]), ray.init

    @functools.wraps(init)
    def join(*ignored: Any, **also_ignored: Any) -> Any:
        """As in Ray Tune, a trial is already part of the cluster, whatever it asks for."""
        return init(ignore_reinit_error=True, **job)

    ray.init = join


def _wrap_get(ray: Any) -> None:
    get, wait = ray.get, ray.wait

    @contextlib.contextmanager
    def lending(references: list[Any], count: int, timeout: float | None) -> Iterator[float | None]:
        """While the trial waits for Ray, lend its CPUs to what it waits for, as a Ray task does."""
        end = time.monotonic() + (math.inf if timeout is None else timeout)
        with contextlib.ExitStack() as stack:
            session, interval = _own_session(), _LEND_CPU_AFTER
            while session and time.monotonic() + interval < end:
                ready = wait(references, num_returns=count, timeout=interval, fetch_local=False)[0]
                if len(ready) == count:
                    break
                cpus = sum(bundle.get(CPU, 0) for bundle in session.share.bundles)
                if stuck := _unscheduled(ray):
                    if cpus and not session.has_workers and _would_help(ray, stuck, cpus):
                        stack.enter_context(_reserved_for_ray(session, [{CPU: cpus}]))
                    elif interval == _WARN_AFTER:
                        _warn_unschedulable(ray, session, stuck[0])
                    interval = _WARN_AFTER
            yield None if timeout is None else max(0.0, end - time.monotonic())

    @functools.wraps(get)
    def lending_get(references: Any, *, timeout: float | None = None, **options: Any) -> Any:
        listed = references if isinstance(references, list) else [references]
        if not (listed and all(isinstance(each, ray.ObjectRef) for each in listed)):
            return get(references, timeout=timeout, **options)
        with lending(list({*listed}), len({*listed}), timeout) as left:
            return get(references, timeout=left, **options)

    @functools.wraps(wait)
    def lending_wait(
        references: Any, *, num_returns: int = 1, timeout: float | None = None, **options: Any
    ) -> Any:
        with lending(references, min(num_returns, len(references)), timeout) as left:
            return wait(references, num_returns=num_returns, timeout=left, **options)

    ray.get, ray.wait = lending_get, lending_wait


def _unscheduled(ray: Any) -> list[dict[str, float]]:
    """The resource requests of the tasks and actors that Ray has yet to place."""
    from ray.autoscaler.v2.sdk import get_cluster_status

    demands = get_cluster_status(ray.get_runtime_context().gcs_address).resource_demands
    return [
        entry.bundle
        for demand in demands.ray_task_actor_demand
        for entry in demand.bundles_by_count
        if entry.bundle
    ]


def _would_help(ray: Any, stuck: list[dict[str, float]], cpus: float) -> bool:
    free = Counter(ray.available_resources()) + Counter({CPU: cpus})
    return any(Counter(wanted) <= free for wanted in stuck)


def _warn_unschedulable(ray: Any, session: Session, wanted: dict[str, float]) -> None:
    free, total = ray.available_resources(), ray.cluster_resources()
    there = ", ".join(f"{free.get(name, 0):g} of {total.get(name, 0):g} {name}" for name in wanted)
    text = f"waits for Ray, which cannot place a task or actor that needs {wanted}."
    session.send(
        TrialWarning(f"{text} Free in the cluster: {there}. Leave room beside the trials.")
    )


def _wrap_fit(module: Any) -> None:
    kind = module.DataParallelTrainer
    fit, default_callbacks = kind.fit, kind._create_default_callbacks

    @functools.wraps(fit)
    def admitted_fit(trainer: Any) -> Any:
        if (session := _own_session()) is None:
            return fit(trainer)
        scaling = trainer.scaling_config
        each = {name: n for name, n in scaling._resources_per_worker_not_none.items() if n}
        count = (
            scaling.num_workers if isinstance(scaling.num_workers, int) else scaling.num_workers[0]
        )
        with _reserved_for_ray(session, [each] * count):
            return _relay_reports(session, lambda: fit(trainer))

    def without_cleaner(trainer: Any) -> list[Any]:
        # The cleaner is a detached actor that would outlive a killed fit(). It is not needed,
        # since Ray removes the placement groups when the trial's job ends.
        cleaner = module.PlacementGroupCleanerCallback
        return [each for each in default_callbacks(trainer) if not isinstance(each, cleaner)]

    kind.fit, kind._create_default_callbacks = admitted_fit, without_cleaner


@functools.cache
def _listener() -> socket.socket:
    listener = sockets.listen_locally(report_socket())
    listener.settimeout(0.05)
    return listener


def _relay_reports(session: Session, fit: Callable[[], Any]) -> Any:
    """Run `fit` on another thread, so that this one can report, and unwind if it is stopped."""
    outcome: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def run() -> None:
        try:
            outcome.put((fit(), None))
        except BaseException as error:
            outcome.put((None, error))

    listener = _listener()
    threading.Thread(target=run, daemon=True).start()
    while outcome.empty():
        session.exit_if_asked()
        with (
            contextlib.suppress(TimeoutError, ConnectionError),
            listener.accept()[0] as connection,
        ):
            if wire.is_same_user(connection):
                session.report(wire.receive(connection).unpack())
                wire.send(connection, wire.pack(None, "an answer"))
    result, error = outcome.get()
    if error:
        raise error
    return result
