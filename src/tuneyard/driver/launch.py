"""Setting a run up, and taking it down."""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from tuneyard.common.errors import StorageError, TooLargeError, TuneError
from tuneyard.common.notices import Notices, warn
from tuneyard.core.core import Core
from tuneyard.core.resources import Request
from tuneyard.driver import console, detach, restore, standalone_services
from tuneyard.driver.background import BackgroundTurns
from tuneyard.driver.capacity import amounts_by_node, grant_initial_capacity
from tuneyard.driver.context import RunContext
from tuneyard.driver.log_file import DriverLog
from tuneyard.driver.loop import Loop
from tuneyard.driver.origin import Origin
from tuneyard.driver.plan import Plan
from tuneyard.driver.run import ExperimentRun
from tuneyard.driver.signals import Interrupts
from tuneyard.engines.base import Engine, OutOfTimeError
from tuneyard.model.trial import Trial
from tuneyard.store.bucket.waiting import GaveUpError
from tuneyard.store.experiment import PAYLOAD_PREFIX, Experiment
from tuneyard.store.storage import Storage
from tuneyard.trial.libraries import libraries_behind
from tuneyard.trial.program import Program, launch_setting, write_payload
from tuneyard.trial.progress import AUTOMATIC_KEYS
from tuneyard.ui.reasons import describe
from tuneyard.ui.warnings import never_runs


def run(
    plan: Plan, engine: Engine, storage: Storage, start: restore.NewOrRestored, origin: Origin
) -> list[Trial]:
    """Run an experiment: a new one, given the settings to store with it, or a restored one."""
    notices, interrupts, folder = Notices(), Interrupts(), storage.folder
    is_out_of_time = False
    with contextlib.ExitStack() as stack:
        stack.enter_context(_removed_if_empty(folder))
        core = _core(plan, engine)
        program = stack.enter_context(_program(plan, storage, core))
        experiment = stack.enter_context(
            restore.open_experiment(storage, plan, start, notices, interrupts)
        )
        if (fixed := _fixed_request(plan, engine)) and (share := core.ledger.find(fixed)):
            stack.callback(engine.close)
            engine.warm_up(program, share)  # Its template starts while the code is saved.
        for stale in set(folder.glob(f"{PAYLOAD_PREFIX}*")) - {Path(program.payload)}:
            stale.unlink(missing_ok=True)
        stack.enter_context(interrupts)
        with experiment.explained():
            log = stack.enter_context(DriverLog(storage))
        context = _context(plan, experiment, core, engine, notices)
        this_run = ExperimentRun(context, interrupts, log)
        if isinstance(start, restore.RestoreOptions):
            _make_change(this_run, start)
        code = origin.record(experiment)
        if detach.is_detached and not detach.job and (submit := engine.driver_submitter(storage)):
            log.say(f"The driver is Slurm job {this_run.hand_over(start, submit)}.")
            raise SystemExit(0)
        experiment.commit()
        stack.callback(engine.close)
        how_to_go_on = f"To go on: {plan.how_to_go_on(storage)}"
        try:
            engine.start(_for_nodes(structs.replace(program, code=code), experiment, engine))
            this_run.run(start)
        except GaveUpError:
            pass
        except OutOfTimeError as error:
            log.say(str(error))
            is_out_of_time = not interrupts.received
        except KeyboardInterrupt:
            notices.warn_once("interrupted", f"Interrupted. {how_to_go_on}")
            raise
    if is_out_of_time:
        engine.requeue_driver()
    if interrupts.received:
        notices.warn_once("interrupted", f"Stopped by {interrupts.received.name}. {how_to_go_on}")
    if interrupts.received == signal.SIGTERM:
        raise SystemExit(128 + signal.SIGTERM)
    if detach.is_detached and this_run.was_stopped:  # Or the script's next sweep would start.
        raise SystemExit(0)
    if (failed := this_run.decisions.first_failure) and failed.failure:
        if plan.fail_fast == "raise":
            raise failed.failure.exception()
        notices.warn_once("fail fast", f"Stopped at the first failure. {how_to_go_on}")
    return experiment.trials


def refuse_if_reimported() -> None:
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise TuneError(
            "A process that multiprocessing has spawned is running the script again, and would "
            'start a sweep of its own. Put fit() under `if __name__ == "__main__":`.'
        )


def _make_change(this_run: ExperimentRun, start: restore.RestoreOptions) -> None:
    try:
        if start.change:
            this_run.edits.make(start.change)
    except ValueError as error:
        if not start.is_optional:
            raise restore.RefusedChangeError(str(error)) from None
        warn(f"num_samples stays as it was. {error}")


def _core(plan: Plan, engine: Engine) -> Core:
    retention = plan.retention
    rules = replace(plan.rules, max_running=plan.max_running, num_to_keep=retention.keep)
    core = Core(replace(rules, max_total_size=retention.max_total_size))
    for share in standalone_services.shares():
        engine.set_aside(share)
    grant_initial_capacity(core, engine)
    if (fixed := _fixed_request(plan, engine)) and (why := core.ledger.why_never(fixed)):
        message = never_runs(f"A trial of {plan.trainable_name}", why, engine.size_advice)
        raise TooLargeError(message, describe(why))
    return core


def _fixed_request(plan: Plan, engine: Engine) -> Request | None:
    return None if callable(plan.resources) else engine.request_for(plan.resources)


def _context(
    plan: Plan, experiment: Experiment, core: Core, engine: Engine, notices: Notices
) -> RunContext:
    loop = Loop(
        core,
        engine,
        experiment.trials,
        notices,
        experiment.files,
        services_folder=experiment.folder / f"services_{experiment.prefix}",
        run_id=os.urandom(4).hex(),
        look_outside=standalone_services.look_up,
    )
    return RunContext(plan, experiment, notices, core, loop, BackgroundTurns(loop))


@contextlib.contextmanager
def _program(plan: Plan, storage: Storage, core: Core) -> Iterator[Program]:
    folder = storage.folder
    payload = folder / f"{PAYLOAD_PREFIX}{os.urandom(4).hex()}"
    try:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            modules = write_payload(plan.trainable, f"the trainable {plan.trainable_name}", payload)
        except OSError as error:
            raise StorageError(
                f"Cannot write to {folder}: {error}. Fix that, or choose another "
                "RunConfig(storage_path=...)."
            ) from error
        yield Program(
            experiment=storage.name,
            payload=str(payload),
            libraries=[*libraries_behind(modules, plan.own_package), *plan.libraries],
            own_package=plan.own_package,
            follows_imports=plan.trial_count != 1 and not plan.runs_commands,
            reuses_processes=plan.reuses_processes,
            start_in_trial_folder=plan.start_in_trial_folder,
            logs=plan.logs,
            checkpoint_frequency=plan.checkpoint_frequency,
            asks_for_disk=plan.retention.max_total_size is not None,
            books_memory=plan.books_memory,
            runs_commands=plan.runs_commands,
            metrics=[key for key in plan.used_keys if key not in AUTOMATIC_KEYS],
            nodes=amounts_by_node(core),
            echo=plan.echo and not detach.is_detached,
            has_terminal=console.has_terminal(),
            **launch_setting(plan.set_up),
        )
    finally:
        with contextlib.suppress(OSError):
            payload.unlink()


def _for_nodes(program: Program, experiment: Experiment, engine: Engine) -> Program:
    if engine.is_remote:
        experiment.files.share(Path(program.payload))
    if (bucket := experiment.access_for_nodes()) is None:
        return program
    return structs.replace(program, bucket=bucket, libraries=[*program.libraries, "pyarrow.fs"])


@contextlib.contextmanager
def _removed_if_empty(folder: Path) -> Iterator[None]:
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()
