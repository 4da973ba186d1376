"""Handing trials to the core: new ones from the searcher, and those of an earlier run."""

from tuneyard.core.demand import MAX_NEEDS
from tuneyard.core.events import Submitted
from tuneyard.core.reasons import Reason, Why
from tuneyard.core.records import PausedBy
from tuneyard.core.resources import Request
from tuneyard.driver import restore
from tuneyard.driver.checkpoints import CheckpointReporter
from tuneyard.driver.context import RunContext
from tuneyard.driver.controller import TrialController
from tuneyard.driver.policy_caller import PolicyCaller
from tuneyard.driver.trial_factory import TrialFactory
from tuneyard.driver.trial_resources import TrialResources
from tuneyard.model.history import EventKind
from tuneyard.model.trial import Trial
from tuneyard.ui import warnings
from tuneyard.ui.summary import ProgressSummary


class TrialSubmitter:
    """Submits restored trials at the start, and then a new one whenever one could start.

    So the searcher is asked as late as can be.
    """

    def __init__(
        self,
        context: RunContext,
        controller: TrialController,
        policies: PolicyCaller,
        resources: TrialResources,
        checkpoints: CheckpointReporter,
        summary: ProgressSummary,
    ) -> None:
        experiment = context.experiment
        self._context = context
        self._core = context.core
        self._controller = controller
        self._policies = policies
        self._resources = resources
        self._checkpoints = checkpoints
        self._summary = summary
        self._factory = TrialFactory(
            context.plan, experiment.folder, experiment.prefix, experiment.trials
        )
        self._had_no_suggestion = False

    def restore(self, start: restore.NewOrRestored) -> None:
        """Submit the stored trials that are to run again."""
        context = self._context
        for trial in context.experiment.trials:
            trial.settings, trial.spellings = context.plan.trial_settings, context.plan.spellings
            if restore.prepare(trial, context.experiment, start, context.notices):
                self._submit_restored(trial)
            else:
                self._checkpoints.list_all(trial, failed=trial.status == Trial.ERROR)
                self._summary.update(trial)

    def has_room(self) -> bool:
        """Whether a new trial should be created now."""
        core = self._core
        if self._controller.spent or core.no_new_trials:
            return False
        # With no trial to wait for, one is created anyway, and the core says what it lacks.
        if core.trials and not core.has_room(self._resources.next_request()):
            return False
        if full := core.why_no_more_checkpoints():
            self._context.notices.warn_once("disk budget", warnings.disk_budget_full(full))
        return not full

    def create(self) -> bool:
        """Return False if the searcher has no suggestion, or no more trials are wanted."""
        if self._controller.spent or self._core.no_new_trials:
            return False
        suggestion = chosen = self._policies.next_added()
        if chosen is None:
            idle = not self._core.trials
            suggestion = self._policies.suggest(self._factory.next_id(), idle)
        self._had_no_suggestion = suggestion is None
        if suggestion is None:
            return False
        with self._context.background:
            trial = self._factory.make(suggestion, is_added=chosen is not None)
        self._context.experiment.add(trial)
        if trial.is_added:
            self._context.log(trial, EventKind.ADDED, Why.ADDED)
        self._policies.added(trial)
        self._context.experiment.save_config(trial)
        self._submit(trial)
        return True

    def next_request(self) -> Request | None:
        """That of a trial which would be created if only there were room."""
        if self._controller.spent or self._had_no_suggestion:
            return None
        return self._resources.next_request()

    def upcoming(self) -> list[Request]:
        """The requests for which the engine should find room."""
        if self._controller.spent:
            return []
        total, created = self._context.plan.trial_count, len(self._context.experiment.trials)
        count = MAX_NEEDS if total is None else min(max(1, total - created), MAX_NEEDS)
        # Room for one, or a searcher that had nothing to suggest would never be asked again.
        return [self._resources.next_request()] * (1 if self._had_no_suggestion else count)

    def why_waiting(self) -> Reason | None:
        """Why the next trial has not been created."""
        core = self._core
        if self._controller.spent:
            return None
        return (
            core.no_new_trials
            or core.why_no_more_checkpoints()
            or (Why.NO_SUGGESTION if self._had_no_suggestion else None)
            or core.why_no_room(self._resources.next_request())
        )

    def _submit_restored(self, trial: Trial) -> None:
        trial.paused &= not trial.ending
        stays_paused = trial.paused and trial.attempt > 0
        if trial.is_finished():
            self._policies.added(trial, is_new=False)
        if (trial.status == Trial.PAUSED) != stays_paused:
            self._policies.paused(trial, stays_paused)
        trial.status = Trial.PENDING
        self._context.experiment.touch(trial)
        # The scheduler's choice of share holds, unless this machine is too small for it.
        chosen = self._resources.request_for(trial.placement_group_factory)
        trial.resized &= not self._core.ledger.why_never(chosen)
        if not trial.resized:
            trial.placement_group_factory = self._context.plan.resources_for(trial.config)
        self._submit(trial)

    def _submit(self, trial: Trial) -> None:
        self._summary.update(trial)
        if trial.checkpoints:
            self._checkpoints.list_all(trial)
        self._controller.add_live(trial)
        request = self._resources.add(trial)
        paused_by = PausedBy.SCHEDULER if trial.paused else PausedBy.NOBODY
        self._context.tell(
            Submitted(
                trial.number, request, trial.attempt, trial.num_failures, paused_by, trial.ending
            )
        )
