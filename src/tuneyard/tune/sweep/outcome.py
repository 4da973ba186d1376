"""How a sweep that has no Python code around it ends: with its best trial, or with an error."""

import contextlib
import signal

from tuneyard.common.errors import TooLargeError, TuneError
from tuneyard.common.notices import warn
from tuneyard.policies.freeze_thaw.scheduler import FreezeThawScheduler
from tuneyard.trial.command.trainable import Command
from tuneyard.tune.result_grid import ResultGrid
from tuneyard.tune.trainable import original_of
from tuneyard.tune.tuner import Tuner
from tuneyard.ui.reporters import say


def run_to_the_end(tuner: Tuner, resource_options: str = "--cpus or --gpus") -> None:
    """Run a sweep of a command, and say which trial has won."""
    tuner._is_from_script = False
    try:
        results = tuner.fit()
    except TooLargeError as error:
        advice = f"Ask for less with {resource_options}."
        raise TuneError(f"A trial can never run: {error.cause}. {advice}") from None
    if not all(result._trial.is_finished() for result in results):
        raise SystemExit(128 + signal.SIGINT)
    if results.num_errors == len(results) > 0 and (failure := results[0]._trial.failure):
        opening = (
            f"All {len(results)} trials failed. The first" if len(results) > 1 else "The trial"
        )
        raise TuneError(f"{opening} failed like this:\n{failure.details or failure.summary}")
    if results._metric:
        _announce_best(results, results._metric, original_of(tuner._trainable))
        if isinstance(tuner._settings.tune_config.scheduler, FreezeThawScheduler):
            _announce_best_step(results, results._metric)
    say(f"Results: {results._storage}")


def _announce_best(results: ResultGrid, metric: str, command: Command) -> None:
    try:
        best = results.get_best_result()
    except RuntimeError as error:
        if command.needs_metric or any(metric in result._trial.scores for result in results):
            warn(str(error))
        return
    trial, score = best._trial, best._trial.scores[metric]
    failed = f", though it failed after step {trial.step}" if best.error else ""
    say(f"Best trial: {trial}, with {metric}={score:g}{failed}")
    say(f"  {trial.command}")
    command.note_best(best.config, score)


def _announce_best_step(results: ResultGrid, metric: str) -> None:
    """That is what the search goes by. The trial that had it may have overfitted since."""
    with contextlib.suppress(RuntimeError):
        best, by_last = results.get_best_result(scope="all"), results.get_best_result()
        score = best._score(metric, results._mode or "", "all")
        if score != by_last._trial.scores[metric]:
            say(f"Best at any step: {best._trial}, with {metric}={score:g}")
            say(f"  {best._trial.command}")
