"""The core's one entry point: it passes each event to the module that deals with it."""

from collections.abc import Callable, Sequence
from typing import assert_never

from tuneyard.core import (
    claims,
    demand,
    events,
    exits,
    recalls,
    reports,
    saturation,
    services,
    stalls,
    starting,
    steering,
    wait_reasons,
)
from tuneyard.core.advancing import advance
from tuneyard.core.commands import Command
from tuneyard.core.reasons import DiskBudgetFull, Reason, Why
from tuneyard.core.records import Process, TrialRecord, holdings_of
from tuneyard.core.resources import Need, Request, Share
from tuneyard.core.state import Rules, State


class Core:
    """Feed it events with `handle`, and call `decide` after each batch of them.

    Deciding is a step of its own so that it sees the whole batch: a pause that is lifted before
    then costs nothing, and admission knows of all that was freed or asked for.
    """

    def __init__(self, rules: Rules) -> None:
        self._state = State(rules)
        self.ledger = self._state.ledger
        self.trials = self._state.trials
        self.running = self._state.running
        self.paused_memory = self._state.paused_memory

    def handle(self, event: events.Event) -> list[Command]:
        state = self._state
        match event:
            case events.FromAttempt():
                trial = self.trials.get(event.trial)
                if trial and trial.process and trial.attempt == event.attempt:
                    self._from_attempt(event, trial, trial.process)
            case events.Submitted():
                steering.submit(state, event)
            case events.Checkpointed():
                state.checkpoints.added(event)
            case events.CheckpointsListed():
                state.checkpoints.listed(event)
            case events.Scored():
                state.checkpoints.scored(event.trial, event.score)
            case events.Paused() | events.Resumed() | events.Stopped() | events.GraceExpired():
                steering.steer(state, event)
            case events.Resized() | events.Reconfigured() | events.Cloned() | events.SaveWanted():
                if trial := self.trials.get(event.trial):
                    steering.edit(state, trial, event)
            case events.Stalled():
                stalls.relieve(state, event.seconds)
            case events.ConcurrencyLimited():
                state.max_running, state.needs_admission = event.max_running, True
            case events.Draining():
                steering.drain(state)
            case events.Claimed(asker=None):
                claims.ask(state, event, None)
            case events.Claimed():
                if event.asker and self.expects(*event.asker):
                    claims.ask(state, event, self.trials[event.asker[0]])
            case events.Released():
                if claim := state.claims.get(event.claim):
                    claims.release(state, claim)
            case events.ServiceExited():
                services.exited(state, state.claims[event.claim], event)
            case _:
                self._from_engine(event)
        return self._take_commands()

    def decide(self) -> list[Command]:
        state = self._state
        if state.postponed is not None:
            state.to_advance |= state.postponed
            state.postponed, state.needs_admission = None, True
        state.checkpoints.decide(state.commands)
        return self._decide()

    def decide_urgent(self) -> list[Command]:
        """Serve recalls and claims, but start no trial and let none return from `report()`.

        This is for the time in which the policies have yet to judge the latest results.
        """
        if self._state.postponed is None:
            self._state.postponed = {}
        return self._decide()

    @property
    def draining(self) -> bool:
        return self._state.draining

    @property
    def no_new_trials(self) -> Why | None:
        """Set while the experiment is paused or stopping."""
        return self._state.no_new_trials

    def needs_decision(self) -> bool:
        """Whether an event since the last `decide` may call for another."""
        state = self._state
        news = state.to_advance or state.needs_admission or state.checkpoints.has_news
        return bool(news) or state.postponed is not None

    def has_ended(self, trial: int) -> bool:
        """Whether a submitted trial's work is over, although its process may remain."""
        record = self.trials.get(trial)
        return record is None or record.end_reason is not None

    def has_processes(self) -> bool:
        return bool(self.running or self.paused_memory)

    def expects(self, trial: int, attempt: int) -> bool:
        """Whether a report or a request from this attempt still counts."""
        record = self.trials.get(trial)
        return bool(
            record and record.process and record.attempt == attempt and not record.is_exiting
        )

    def is_undisturbed(self, trial: int) -> bool:
        """Whether it has a process that nobody waits for to pause or exit."""
        record = self.trials.get(trial)
        process = record and record.process
        return bool(record and process and not (record.is_exiting or process.recall))

    def holdings(self, trial: int) -> list[Share]:
        record = self.trials.get(trial)
        return record.process.holdings() if record and record.process else []

    def has_room(self, request: Request) -> bool:
        """Whether a new trial with this request would start now, and could later be parked."""
        return self.could_start(request) and not self.is_crowded()

    def could_start(self, request: Request) -> bool:
        state = self._state
        if state.slots() == 0 or saturation.is_moving(state):
            return False
        return state.admission.has_room(request, holdings_of(state.paused_memory.reclaimable()))

    def could_resume(self, trial: int) -> bool:
        record = self.trials.get(trial)
        if record and not record.process:  # Parked trials would be stored to make room for it.
            return self.could_start(record.request)
        return bool(record and self._state.admission.fits(record))

    def is_crowded(self) -> bool:
        return self.paused_memory.is_crowded(len(self.running))

    def why_no_more_checkpoints(self) -> DiskBudgetFull | None:
        """Set if the disk budget could not hold the checkpoints of one more trial."""
        return self._state.checkpoints.why_no_more(len(self.trials))

    def is_revocable(self, trial: int) -> bool:
        process = self.trials[trial].process if trial in self.trials else None
        return process is not None and self.ledger.nodes[process.assigned.node].revocable

    def why_waiting(self, trial: TrialRecord, in_detail: bool = True) -> Reason | None:
        return wait_reasons.of_trial(self._state, trial, in_detail)

    def why_no_room(self, request: Request) -> Reason | None:
        return wait_reasons.of_new_trial(self._state, request)

    def is_stalled(self, next_request: Callable[[], Request | None]) -> bool:
        """Whether nothing will happen by itself. `next_request` gives that of the next trial."""
        return stalls.is_stalled(self._state, next_request)

    def service_waits_for_trials(self) -> bool:
        return services.waits_for_trials(self._state)

    def owed(self) -> list[Share]:
        """What we hold beyond our grants, on each node."""
        return [recalls.owed(self._state, node) for node in self.ledger.nodes]

    def balance(self, upcoming: Sequence[Request]) -> tuple[list[Need], list[Share]]:
        return demand.balance(self._state, upcoming)

    def _decide(self) -> list[Command]:
        state = self._state
        self._admit_and_advance()
        for node, recall in state.recalls.items():
            recalls.vacate(state, node, recall)
            self._admit_and_advance()
        while state.admission.claims:
            starting.unblock_claims(state)
            if not (state.to_advance or state.needs_admission):
                break
            self._admit_and_advance()
        return self._take_commands()

    def _admit_and_advance(self) -> None:
        state = self._state
        saturation.review(state)
        while state.to_advance or state.needs_admission:
            # Growth is booked first, so that a trial learns of it in this very answer.
            if state.needs_admission:
                state.needs_admission = False
                starting.admit(state)
            trials, state.to_advance = state.to_advance, {}
            for trial in trials:
                if trial.process:
                    advance(state, trial, trial.process)
            saturation.review(state)

    def _from_attempt(
        self, event: events.FromAttempt, trial: TrialRecord, process: Process
    ) -> None:
        state = self._state
        match event:
            case events.Reported() if not trial.is_exiting:
                reports.reported(state, trial, process, event.report)
            case events.Exited():
                exits.exited(state, trial, process, event.outcome, event.ran_out_of)
            case events.BundlesMoved():
                claims.move_bundles(state, process, event.shares)
            case events.ChildLost():
                state.kill(trial, Why.CHILD_LOST)
            case events.Delayed() if process.recall or trial.is_exiting:
                exits.cancel_unsent_order(state, trial, process, event.started)
            case _ if trial.is_exiting:
                pass
            case events.Measured():
                reports.measured(state, trial, process, event.footprint)
            case events.DiskRequested():
                state.checkpoints.requested(event)
            case events.Returned():
                reports.returned(state, trial)

    def _from_engine(self, event: events.CapacityEvent) -> None:
        state = self._state
        state.needs_admission = True
        match event:
            case events.Granted():
                self.ledger.grant(event.grant)
                self.paused_memory.grant(event.grant)
            case events.Occupied():
                self.ledger.occupy(event.share)
            case events.CardsLost():
                exits.lose_cards(state, event.node, event.cards)
            case events.Withheld():
                recalls.withhold(state, event)
            case events.Displaced():
                recalls.restart_elsewhere(state, event.share)
            case events.Starved():
                state.starved = event.starved
            case events.CardsLimited():
                self.ledger.cards.limits = event.limits
            case events.Idle():
                for trial, process in self.paused_memory.resting():
                    if process.assigned.node == event.node and trial.can_be_stored:
                        state.exit_when_saved(trial, process, Why.IDLE_NODE)
            case _:
                assert_never(event)

    def _take_commands(self) -> list[Command]:
        commands, self._state.commands = self._state.commands, []
        return commands
