"""Population based training (Jaderberg et al., 2017)."""

import math
import random
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

from tuneyard.common.alias import Alias
from tuneyard.common.errors import check_number
from tuneyard.common.nested import DEFAULT_METRIC, Config, KeyPath, Metrics, flatten
from tuneyard.common.state import Table
from tuneyard.model.trial import Trial
from tuneyard.policies.mutation import Mutations
from tuneyard.policies.pbt_policy import log_cloning
from tuneyard.policies.scheduler import Controller, RankingScheduler, TrialScheduler


@dataclass
class _Member:
    """What the scheduler knows of one trial in the population."""

    since: float = 0.0
    """The time from which its current interval counts."""
    time: float = 0.0
    merit: float | None = None
    barrier_step: int | None = None
    """The step at which it began to wait for the others."""

    last_perturbation_time = Alias("since")
    last_train_time = Alias("time")
    last_score = Alias("merit")


class PopulationBasedTraining(RankingScheduler):
    """After each interval, a trial among the worst takes over from one among the best.

    It gets that trial's checkpoint, and its config altered by `hyperparam_mutations` and then by
    `custom_explore_fn`. With `synch`, all trials wait for each other first. Where they outnumber
    the slots, they take turns of one interval.

    A subclass may override `_save_trial_state`, `_quantiles`, `_get_new_config` and `_exploit`.
    These have Ray Tune's names and arguments, so that its PB2 runs as such a subclass.
    """

    _saved = ("_seed", "_members", "_num_checkpoints", "_num_perturbations")
    _unsaved = frozenset({"_mutations", "_custom_explore_fn", "_explorer"})
    _num_checkpoints = _num_perturbations = 0
    _explorer: random.Random | None = None
    """The generator that has chosen the donor, and goes on to alter its config."""

    _trial_state = Alias("_members")
    _perturbation_interval = Alias("_interval")
    _hyperparam_mutations = Alias("_mutations.rules")
    _resample_probability = Alias("_mutations.resample_probability")
    _perturbation_factors = Alias("_mutations.factors")

    def __init__(
        self,
        time_attr: str = "time_total_s",
        metric: str | None = None,
        mode: str | None = None,
        perturbation_interval: float = 60.0,
        burn_in_period: float = 0.0,
        hyperparam_mutations: dict[str, Any] | None = None,
        quantile_fraction: float = 0.25,
        resample_probability: float = 0.25,
        perturbation_factors: Sequence[float] = (1.2, 0.8),
        custom_explore_fn: Callable[[Config], Config] | None = None,
        log_config: bool = True,
        require_attrs: bool = True,
        synch: bool = False,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        check_number("perturbation_interval", perturbation_interval, above=0)
        check_number("burn_in_period", burn_in_period)
        if not 0 <= quantile_fraction <= 0.5:
            raise ValueError(f"quantile_fraction must lie from 0 to 0.5, not {quantile_fraction}.")
        if not 0 <= resample_probability <= 1:
            raise ValueError(
                f"resample_probability must lie from 0 to 1, not {resample_probability}."
            )
        if not (hyperparam_mutations or custom_explore_fn):
            raise ValueError("Say what may change: give hyperparam_mutations or custom_explore_fn.")
        self._mutations = Mutations(
            hyperparam_mutations or {}, resample_probability, perturbation_factors
        )
        self._custom_explore_fn = custom_explore_fn
        self._interval, self._burn_in_period = perturbation_interval, burn_in_period
        self._quantile_fraction = quantile_fraction
        self._log_config, self._require_attrs, self._synch = log_config, require_attrs, synch
        self._seed = random.getrandbits(64)
        self._members: Table[Trial, _Member] = Table()

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        if spec.get("num_samples") == -1:
            self._set_trial_count(None)
        return super().set_search_properties(metric, mode)

    def _set_trial_count(self, count: int | None) -> None:
        if count is None:
            raise ValueError("num_samples is the size of PBT's population, and cannot be -1.")

    def _change_parameter(self, path: KeyPath, space: Any) -> None:
        self._mutations.change(path, space)

    def on_trial_add(self, tune_controller: Controller, trial: Trial) -> None:
        self._members[trial] = _Member()
        trial.config = self._mutations.complete(trial.config, self._rng(trial))

    def on_trial_result(self, tune_controller: Controller, trial: Trial, result: Metrics) -> str:
        member, time, merit = self._members[trial], self._time(result), self._merit(result)
        if time is None or merit is None or member.barrier_step is not None:
            return self.CONTINUE
        self._members.touch(trial)
        due = max(self._burn_in_period, member.since + self._interval)
        stride, member.time = time - member.time, time
        if time < due:
            # A function saves only when it reports, so it has to be asked one step ahead.
            if time + stride >= due and not trial.can_save:
                tune_controller.save_trial(trial)
            return self.CONTINUE
        member.since = time
        self._save_trial_state(member, time, result, trial)
        if self._synch:
            member.barrier_step = trial.step + 1
        cloned = not self._synch and self._replace_worst(tune_controller, [trial])
        if not cloned and (trial.can_save or time + stride >= member.since + self._interval):
            tune_controller.save_trial(trial)
            self._num_checkpoints += 1
        others_wait = not tune_controller.spent or any(
            other.status in (Trial.PENDING, Trial.PAUSED) for other in self._members
        )
        return self.PAUSE if self._synch or others_wait else self.CONTINUE

    def on_trial_complete(self, tune_controller: Controller, trial: Trial, result: Metrics) -> None:
        del self._members[trial]

    def on_trial_error(self, tune_controller: Controller, trial: Trial) -> None:
        del self._members[trial]

    def on_trial_remove(self, tune_controller: Controller, trial: Trial) -> None:
        del self._members[trial]

    def choose_trial_to_run(self, tune_controller: Controller) -> Trial | None:
        if not (tune_controller.spent or tune_controller.stalled):
            # Resumed trials go before new ones, so the population would never be complete.
            return None
        if not self._synch:
            return TrialScheduler.choose_trial_to_run(self, tune_controller)
        # The last in the population is mostly the last to arrive.
        if all(_is_at_barrier(*entry) for entry in reversed(self._members.items())):
            self._replace_worst(tune_controller, self._members)
            for trial, member in self._members.items():
                member.barrier_step = None
                self._members.touch(trial)
                tune_controller.resume_trial(trial)
        return None

    def set_state(self, state: Any) -> None:
        super().set_state(state)
        if not isinstance(self._members, Table):  # Release 0.1.0 stored a dict.
            self._members = Table(rows=self._members)

    def last_scores(self, trials: list[Trial]) -> list[float]:
        """Of the unfinished trials that have one. Higher is better, whatever the mode."""
        scores = (self._members[trial].merit for trial in trials if trial in self._members)
        return [score for score in scores if score is not None]

    def reset_stats(self) -> None:
        self._num_checkpoints = self._num_perturbations = 0

    def debug_string(self) -> str:
        return (
            f"{type(self).__name__}: {self._num_checkpoints} checkpoints, "
            f"{self._num_perturbations} perturbations"
        )

    def _save_trial_state(self, state: _Member, time: float, result: Metrics, trial: Trial) -> Any:
        """Note the result that ends an interval. Return its score, for which higher is better."""
        state.merit = self._merit(result)
        return self._metric_op * result[self._metric or DEFAULT_METRIC]

    def _quantiles(self) -> tuple[list[Trial], list[Trial]]:
        """The worst trials and the best."""
        merits = {
            t: m.merit for t, m in self._members.items() if m.merit is not None and not t.ending
        }
        ranked = sorted(merits, key=merits.__getitem__)
        count = min(math.ceil(len(ranked) * self._quantile_fraction), len(ranked) // 2)
        return ranked[:count], ranked[len(ranked) - count :]

    def _get_new_config(self, trial: Trial, trial_to_clone: Trial) -> tuple[Config, dict[str, Any]]:
        """The dict is for a description of the changes, which nothing here reads."""
        config = self._mutations.explore(trial_to_clone.config, self._explorer or self._rng(trial))
        if self._custom_explore_fn:
            config = self._custom_explore_fn(config)
            if not isinstance(config, dict):
                raise TypeError(f"custom_explore_fn must return the new config, not {config!r}.")
        return config, {}

    def _exploit(self, tune_controller: Controller, trial: Trial, trial_to_clone: Trial) -> None:
        donor = trial_to_clone
        config, _ = self._get_new_config(trial, donor)
        if not (tune_controller.clone_trial(trial, donor, config) and donor.resume_point):
            return
        # It keeps its poor score until it has a new one. With its donor's, the population would
        # soon seem so good that nearly every new score was among the worst.
        member = self._members[trial]
        member.since = member.time = self._time(flatten(donor.resume_point.result)) or 0.0
        self._num_perturbations += 1
        if self._log_config:
            log_cloning(trial, donor, config)

    def _replace_worst(self, controller: Controller, due: Container[Trial]) -> bool:
        """Make each `due` trial that is among the worst a clone of a good one. Say if any was."""
        worst, best = self._quantiles()
        if not (worst := [trial for trial in worst if trial in due]):
            return False
        donors = [trial for trial in best if trial.has_checkpoint()] or best
        before = self._num_perturbations
        for trial in worst:
            self._explorer = self._rng(trial)
            self._exploit(controller, trial, self._explorer.choice(donors))
        return self._num_perturbations != before

    def _rng(self, trial: Trial) -> random.Random:
        return random.Random(f"{self._seed}/{trial.number}/{trial.steps}")

    def _needed_keys(self) -> list[str]:
        return super()._needed_keys() if self._require_attrs else []


def _is_at_barrier(trial: Trial, member: _Member) -> bool:
    """Whether it has saved and paused, or has turned out unable to pause."""
    step = member.barrier_step
    return step is not None and (trial.status == Trial.PAUSED or trial.step > step)
