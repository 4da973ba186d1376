"""From Ray Tune's settings to the driver's plan."""

import contextlib
import os
import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from tuneyard.common.errors import parse_size
from tuneyard.common.notices import warn
from tuneyard.common.text import file_name
from tuneyard.core.state import Rules
from tuneyard.driver import engine_choice
from tuneyard.driver.plan import Plan, Search
from tuneyard.model.ray_trial import TrialSettings
from tuneyard.model.retention import Retention
from tuneyard.model.trial import Trial
from tuneyard.policies.callback import Callback
from tuneyard.policies.freeze_thaw.scheduler import FreezeThawScheduler
from tuneyard.policies.resizing import ResourceChangingScheduler
from tuneyard.policies.scheduler import FIFOScheduler
from tuneyard.policies.stoppers import CombinedStopper, Stopper, TimeoutStopper, as_stopper
from tuneyard.search.hidden import refuse_hidden_variables
from tuneyard.search.model_searcher import ModelSearcher
from tuneyard.search.searcher import Searcher, innermost, introduce
from tuneyard.search.variants import BasicVariantGenerator
from tuneyard.trial import declared_gpus
from tuneyard.trial.command.trainable import WATCHER, Command
from tuneyard.trial.engine_advice import REDIRECT
from tuneyard.trial.trainable import Trainable, can_save
from tuneyard.tune import trainable as trainables
from tuneyard.tune.compat.export import exporting
from tuneyard.tune.compat.ray_callbacks import adopt_callback
from tuneyard.tune.compat.settings import SyncConfig
from tuneyard.tune.config import (
    CheckpointConfig,
    FailureConfig,
    RunConfig,
    TuneConfig,
    log_names,
)
from tuneyard.tune.editing import Editor, as_typed
from tuneyard.tune.progress_reporter import Reporting
from tuneyard.tune.registry import with_registered
from tuneyard.tune.settings import Settings

_CALLER_OF_FIT = 4
_WITHOUT_OBJECTIVE = (BasicVariantGenerator, FIFOScheduler)

DEFAULT_CALLBACKS: list[Callable[[], Callback]] = []
"""Callbacks that every experiment gets. `tuneyard run` adds to them."""

_objectives: WeakKeyDictionary[object, tuple[str | None, str | None]] = WeakKeyDictionary()


def make_plan(trainable: Any, settings: Settings) -> Plan:
    # Copies, which checks again whatever has been assigned since they were made.
    tuning, running = replace(settings.tune_config), replace(settings.run_config)
    failures = replace(running.failure_config or FailureConfig())
    checkpoints = replace(running.checkpoint_config or CheckpointConfig())
    saves = _check_saving(trainable, checkpoints)
    _refuse_used_policies(tuning)
    search = make_search(settings)
    _warn_if_searcher_starves(search)
    metric, mode = search.metric, search.mode
    chdir = tuning.chdir_to_trial_dir and os.environ.get("RAY_CHDIR_TO_TRIAL_DIR") != "0"
    original = trainables.original_of(trainable)
    runs_commands = getattr(original, "runs_a_command", False)
    plan = Plan(
        **vars(search),
        trainable=with_registered(exporting(trainable, settings.export_formats)),
        set_up=_set_up(trainable),
        trainable_name=trainables.name_of(trainable),
        own_package=trainables.package_of(trainable),
        runs_commands=runs_commands,
        reuses_processes=tuning.reuse_actors and _can_reuse_processes(trainable, runs_commands),
        own_resources=trainables.resources_of(trainable),
        callbacks=_callbacks(running, metric, mode),
        rules=Rules(
            max_failures=failures.max_failures,
            save_at_end=saves and checkpoints.checkpoint_at_end is not False,
            paused_memory=_size("paused_memory", running.paused_memory),
            rerun=engine_choice.terms.rerun,
            freeze_to_pause=runs_commands,
        ),
        fail_fast="raise" if isinstance(failures.fail_fast, str) else failures.fail_fast,
        retention=Retention(
            checkpoints.num_to_keep,
            checkpoints.checkpoint_score_attribute,
            checkpoints.checkpoint_score_order,
            _size("max_total_size", checkpoints.max_total_size),
        ),
        checkpoint_frequency=checkpoints.checkpoint_frequency or 0,
        name_trial=tuning.trial_name_creator,
        name_folder=tuning.trial_dirname_creator,
        start_in_trial_folder=bool(chdir),
        logs=log_names(running.log_to_file),
        sync=(running.sync_config or SyncConfig())._rules(),
        verbose=0
        if running.progress_reporter
        else 1
        if running.verbose is None
        else running.verbose,
        echo=running.verbose != 0 and engine_choice.echoes(),
        trial_settings=TrialSettings(
            running.stop if isinstance(running.stop, dict) else {},
            failures.max_failures,
            checkpoints.checkpoint_frequency or 0,
            saves and checkpoints.checkpoint_at_end is not False,
            log_names(running.log_to_file),
            settings.restore_path,
            list(settings.export_formats),
        ),
    )
    return _for_command(plan, original) if isinstance(original, Command) else plan


def make_search(settings: Settings) -> Search:
    tuning, running, space = settings.tune_config, settings.run_config, settings.space
    refuse_hidden_variables(space)
    metric, mode = settings.objective()
    searcher = tuning.search_alg or BasicVariantGenerator()
    scheduler = tuning.scheduler or FIFOScheduler()
    spec = {"stop": running.stop, "num_samples": tuning.num_samples}
    introduce(searcher, metric, mode, space, **spec)
    if settings.searcher_limit:
        searcher._set_limit(settings.searcher_limit)
    search = Search(
        space=space,
        space_as_typed=as_typed(space),
        num_samples=tuning.num_samples,
        added=settings.added,
        metric=metric,
        mode=mode,
        searcher=searcher,
        scheduler=scheduler,
        stopper=_stopper(tuning, running),
        max_running=_cap(tuning, searcher),
        share=settings.share,
        spellings={name: dict(typed) for name, typed in settings.spellings.items()},
        editor=Editor(settings),
    )
    search.count_trials()
    introduce(scheduler, metric, mode, total_num_samples=search.trial_count, **spec)
    for path, values in settings.parameters.items():
        scheduler._change_parameter(path, values)
    return search


def _for_command(plan: Plan, command: Command) -> Plan:
    # Searchers may bring parameters of their own, so only a space that has some can be checked.
    if plan.space:
        command.check(plan.space)
    program = command.python_program()

    def command_line(trial: Trial) -> str:
        typed = command.spelled(trial.spellings)
        with contextlib.suppress(ValueError):  # The trial fails of it, and says why.
            return typed.rerun_line(trial.config, trial.trial_id, trial.local_path)
        return ""

    return replace(
        plan,
        libraries=[WATCHER, *(program.first_imports() if program else ())],
        command_line=command_line,
        own_package=program.package if program else "",
        # The usual name has commas and equals signs, which would break a flag that holds it.
        name_folder=plan.name_folder or (lambda trial: file_name(str(trial))),
    )


def _set_up(trainable: Any) -> list[str]:
    modules = [declared_gpus.__name__] if trainables.starts_ray_actors(trainable) else []
    if isinstance(trainable, type) and not issubclass(trainable, Trainable):
        modules.append(REDIRECT)  # Then a subclass of Ray's `Trainable` loads as one of ours.
    return modules


def _callbacks(running: RunConfig, metric: str | None, mode: str | None) -> list[Callback]:
    callbacks = list(map(adopt_callback, running.callbacks or ()))
    given: set[object] = set(map(type, callbacks))
    callbacks += [kind() for kind in DEFAULT_CALLBACKS if kind not in given]
    if running.progress_reporter and running.verbose != 0:
        callbacks.append(Reporting(running.progress_reporter, metric, mode))
    return callbacks


def _size(name: str, size: int | str | None) -> int | None:
    return None if size is None else parse_size(name, size)


def _cap(tuning: TuneConfig, searcher: Searcher) -> int | None:
    caps = [tuning.max_concurrent_trials, getattr(searcher, "max_concurrent", None)]
    return min((cap for cap in caps if isinstance(cap, int) and cap > 0), default=None)


def _stopper(tuning: TuneConfig, running: RunConfig) -> Stopper | None:
    stopper = None if running.stop is None else as_stopper(running.stop)
    if tuning.time_budget_s is None:
        return stopper
    return CombinedStopper(stopper or Stopper(), TimeoutStopper(tuning.time_budget_s))


def _check_saving(trainable: Any, checkpoints: CheckpointConfig) -> bool:
    """Whether the trainable writes a checkpoint when it is asked to."""
    saves = isinstance(trainable, type) and can_save(trainable)
    for option in ("checkpoint_frequency", "checkpoint_at_end"):
        if getattr(checkpoints, option) and not saves:
            raise ValueError(
                f"{option} needs a Trainable class with save_checkpoint(). A function chooses "
                "for itself when to save: tune.report(metrics, checkpoint=...)."
            )
    return saves


def _refuse_used_policies(tuning: TuneConfig) -> None:
    """A used searcher or scheduler has ranked results by one metric, so it can take no other."""
    objective = tuning.metric, tuning.mode
    for policy in (tuning.search_alg, tuning.scheduler):
        learns = isinstance(policy, Hashable) and policy and type(policy) not in _WITHOUT_OBJECTIVE
        if learns and (earlier := _objectives.setdefault(policy, objective)) != objective:
            raise ValueError(
                f"This {type(policy).__name__} has served an experiment whose metric and mode "
                f"were {earlier}. Make a new one for {objective}."
            )


def _warn_if_searcher_starves(search: Search) -> None:
    searcher, scheduler = innermost(search.searcher), search.scheduler
    if isinstance(scheduler, ResourceChangingScheduler):
        scheduler = scheduler._base_scheduler
    if isinstance(scheduler, FreezeThawScheduler) and isinstance(searcher, ModelSearcher):
        warn(
            f"{type(searcher).__name__} learns from trials that have ended, and freeze-thaw keeps "
            "most of them paused. Leave the search out, and it proposes the configs itself."
        )


def _can_reuse_processes(trainable: Any, runs_commands: bool) -> bool:
    can = not (runs_commands or trainables.starts_ray_actors(trainable))
    if not can:
        warnings.warn(
            "tuneyard ignores reuse_actors for a command, and for a trainable that starts Ray "
            "actors: each trial gets a new process.",
            stacklevel=_CALLER_OF_FIT,
        )
    return can
