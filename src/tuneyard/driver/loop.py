"""The driver's loop.

Each turn hears the agents, tells the core, commits, and only then passes on the core's orders.
So nothing is acknowledged, and no attempt starts, that a crash could make the journal forget.
"""

import math
import signal
import time
from itertools import takewhile

from tuneyard.agent.messages import AttemptMessage, ToProcess
from tuneyard.core.commands import Dismiss, Start
from tuneyard.core.demand import MAX_NEEDS
from tuneyard.core.events import Draining
from tuneyard.core.resources import Request
from tuneyard.driver import restore, standalone_services
from tuneyard.driver.capacity import CapacityBalancer
from tuneyard.driver.children.service_requests import ServiceRequests
from tuneyard.driver.orders import for_agent
from tuneyard.driver.registry import Registry
from tuneyard.driver.signals import GRACE, Interrupts
from tuneyard.driver.status_writer import Window
from tuneyard.driver.trial_factory import TrialFactory
from tuneyard.driver.trial_messages import hear
from tuneyard.engines.base import Capacity, Engine, FromEngine
from tuneyard.model.trial import EndReason, Trial
from tuneyard.trial.messages import DiskGranted, Exit

SCHEDULER_PATIENCE = 30.0
"""Seconds that a scheduler may leave every trial paused, when no new one can start."""

_TICK = 0.1
_NEW_TRIALS_PER_TURN = 64
_FAIL_FAST_GRACE = 2.0


class Driver:
    def __init__(self, registry: Registry, engine: Engine) -> None:
        self._registry = registry
        self._engine = engine
        self._core = registry.core
        self._control = registry.control
        self._advisors = registry.advisors
        experiment = self._experiment = registry.experiment
        self._helpers = registry.nesting.helpers
        self._desk = ServiceRequests(str(experiment.folder), registry.nesting, self._pump)
        self._supply = CapacityBalancer(engine, self._core, experiment.trials)
        self._window = Window(registry)
        self._searcher_is_silent = False
        self._unheard: list[FromEngine] = []
        self._factory = TrialFactory(
            registry.plan, experiment.folder, registry.prefix, experiment.trials
        )
        self._may_write: list[Trial] = []
        self._stopped = False
        self._deadline = math.inf
        self._stalled_since = math.inf

    def run(self, start: restore.Start, interrupts: Interrupts) -> None:
        with standalone_services.serving(self._desk):
            try:
                self._run_trials(start, interrupts)
                self._advisors.call_back("on_experiment_end", trials=self._experiment.trials)
                self._note("interrupted" if self._core.draining else "finished")
                self._commit()
                self._registry.nesting.services.end(None)
                while self._helpers.alive and self._pump():
                    pass
            except Exception as error:
                self._window.note_failure(error)
                raise
            finally:
                self._engine.close()
                for trial in self._control.get_live_trials():
                    self._experiment.discard_staged(trial)
        self._registry.watch.check(over=not self._core.draining)

    def _run_trials(self, start: restore.Start, interrupts: Interrupts) -> None:
        registry, plan = self._registry, self._registry.plan
        self._advisors.call_back(
            "setup",
            stop=plan.stopper,
            num_samples=plan.num_samples,
            total_num_samples=plan.trial_count,
        )
        registry.reporter.open()
        try:
            self._window.open()
            for trial in self._experiment.trials:
                registry.take_up(trial, start)
            heard = self._poll(0)
            while self._turn(heard, interrupts):
                if time.monotonic() > self._deadline:
                    self._deadline = math.inf
                    self._kill_all()
                heard = self._poll(_TICK)
        finally:
            registry.reporter.close()

    def _poll(self, timeout: float) -> list[FromEngine]:
        unheard, self._unheard = self._unheard, []
        return unheard + self._engine.poll(0 if unheard else timeout)

    def _pump(self) -> bool:
        """Attend to services alone, outside a turn, and say whether any may still come or go."""
        nesting = self._registry.nesting
        self._desk.attend()
        if self._supply.is_due():
            self._registry.tell_all(self._supply.balance([]))
        self._registry.place_claims()
        self._supply.dispatch(self._helpers)
        for message in self._engine.poll(_TICK / 10):
            if isinstance(message, AttemptMessage) and nesting.is_service(message.trial):
                nesting.hear_helper(message)
            elif isinstance(message, Capacity):
                self._registry.tell(message.event)
            else:
                self._unheard.append(message)
        return not self._core.has_hopeless_service()

    def _kill_all(self) -> None:
        for number, state in self._core.trials.items():
            if state.process:
                self._engine.send(ToProcess(number, state.attempt, Exit(), 0))
        for helper, (_, owner) in self._helpers.alive.items():
            if owner:
                self._helpers.dismiss(helper, 0)

    def _turn(self, heard: list[FromEngine], interrupts: Interrupts) -> bool:
        """Return whether there is more to do."""
        registry = self._registry
        self._advisors.turn += 1
        self._advisors.announce("on_step_begin")
        if interrupts.received:
            self._drain(GRACE[interrupts.received])
        for message in heard:
            hear(registry, message)
        self._desk.attend()
        self._window.take_commands()
        if self._window.is_stopped:
            registry.notices.warn_once(
                "stop", "Stopping as asked. Tuner.restore() goes on from here."
            )
            self._drain(GRACE[signal.SIGTERM])
        if registry.first_failure:
            self._drain(_FAIL_FAST_GRACE)
        if not self._stopped and self._advisors.stop_all():
            self._stopped = True
            self._end_all(EndReason.CONDITION)
        self._fill()
        if self._supply.is_due():
            registry.tell_all(self._supply.balance(self._upcoming()))
            self._fill()
        self._may_write = registry.disk.grant()
        self._relieve_stall()
        self._advisors.announce("on_step_end")
        if self._window.is_due():
            self._note()
        self._commit()
        self._dispatch()
        registry.watch.check(over=False)
        registry.reporter.tick()
        if self._core.draining:
            return self._core.has_processes()
        return bool(self._core.trials) or not (self._stopped or self._control.spent)

    def _fill(self) -> None:
        """Start what fits. The searcher is asked last, and so knows all that it can."""
        registry, core = self._registry, self._core
        registry.decide()
        for _ in range(_NEW_TRIALS_PER_TURN):
            if self._makes_no_more():
                return
            # With nothing alive there is nobody to wait for, and the core says what is missing.
            has_room = core.has_room(registry.shares.next_request()) or not core.trials
            if not (has_room and registry.disk.has_room(len(core.trials)) and self._add_trial()):
                return

    def _makes_no_more(self) -> bool:
        return self._stopped or self._control.spent or self._core.draining or self._window.is_paused

    def _note(self, ended: str = "") -> None:
        hindrances = {
            "the experiment is stopping": self._stopped or self._core.draining,
            "the experiment is paused": self._window.is_paused,
            "max_total_size has no room for its checkpoints": not self._registry.disk.fits(
                len(self._core.trials)
            ),
            "the searcher has no suggestion yet": self._searcher_is_silent,
        }
        hindrance = next((text for text, holds in hindrances.items() if holds), "")
        self._window.note(self._registry.shares.next_request(), hindrance, ended)

    def _add_trial(self) -> bool:
        if self._makes_no_more():
            return False
        suggestion = self._advisors.suggest(self._factory.next_id(), not self._core.trials)
        self._searcher_is_silent = suggestion is None
        if suggestion is not None:
            self._registry.add(self._factory.make(suggestion))
        self._registry.decide()
        return suggestion is not None

    def _upcoming(self) -> list[Request]:
        """The trials that would be made if there were room."""
        registry, count = self._registry, self._registry.plan.trial_count
        if self._makes_no_more():
            return []
        # Room for one, or a searcher that had nothing to suggest would never be asked again.
        left = (
            1
            if self._searcher_is_silent
            else MAX_NEEDS
            if count is None
            else count - len(self._experiment.trials)
        )
        live = len(self._core.trials)
        fitting = takewhile(
            lambda more: registry.disk.fits(live + more), range(min(left, MAX_NEEDS))
        )
        return [registry.shares.next_request()] * len(list(fitting))

    def _is_stalled(self) -> bool:
        core, waiting = self._core, self._registry.disk.waiting
        if core.draining or self._window.is_paused or not core.trials:
            return False
        if waiting:
            return len(waiting) >= core.count_active()
        if not core.idle or any(trial.held for trial in self._control.get_live_trials()):
            return False
        return not (self._engine.elastic and self._awaits_room())

    def _awaits_room(self) -> bool:
        """Whether a new trial is only waiting for the engine."""
        return not self._searcher_is_silent and bool(self._core.balance(self._upcoming()[:1])[0])

    def _relieve_stall(self) -> None:
        """When nothing will happen by itself, ask the scheduler first, and give up work last."""
        registry = self._registry
        if self._is_stalled():
            self._control.stalled = True
            self._advisors.choose()
            self._control.stalled = False
            if self._control.has_wishes:
                self._fill()
            elif registry.disk.waiting:
                self._may_write += registry.disk.grant(stuck=True)
            elif not self._add_trial():
                self._wait_for_scheduler()
                return
        self._stalled_since = math.inf

    def _wait_for_scheduler(self) -> None:
        self._stalled_since = min(self._stalled_since, time.monotonic())
        if time.monotonic() - self._stalled_since > SCHEDULER_PATIENCE:
            self._registry.notices.warn_once(
                "stalled",
                f"{type(self._registry.plan.scheduler).__name__} has left {len(self._core.trials)} "
                f"trials paused for {SCHEDULER_PATIENCE:g} s with nothing else to run, so they end "
                "here. To resume one, return it from choose_trial_to_run().",
            )
            self._end_all(EndReason.ABANDONED)
            self._registry.decide()

    def _end_all(self, ending: EndReason) -> None:
        for trial in self._control.get_live_trials():
            self._control.end_trial(trial, ending)

    def _drain(self, grace: float) -> None:
        if not self._core.draining:
            self._deadline = time.monotonic() + grace
            self._registry.tell(Draining())

    def _commit(self) -> None:
        self._advisors.states.save()
        self._experiment.commit()

    def _dispatch(self) -> None:
        orders, self._registry.orders = self._registry.orders, []
        for order in orders:
            trial = self._experiment.trials[order.trial]
            if isinstance(order, Start):
                self._experiment.open_files(trial)
                self._advisors.announce("on_trial_start", trial=trial)
                if trial.has_checkpoint():
                    self._advisors.announce("on_trial_restore", trial=trial)
            self._engine.send(for_agent(order, trial))
            if isinstance(order, Dismiss):
                self._registry.nesting.end_workers((order.trial, order.attempt))
        self._supply.dispatch(self._helpers)
        for trial in self._may_write:
            self._engine.send(ToProcess(trial.number, trial.attempt, DiskGranted()))
