"""The state machine over all trials."""

from collections.abc import Sequence
from typing import assert_never

from tuneyard.core import claims, demand, events, recalls, wait_reasons
from tuneyard.core.admission import Rank
from tuneyard.core.advancing import INTERRUPTED, RESIZED, settle
from tuneyard.core.commands import Command, Evicted, Warned
from tuneyard.core.lifecycle import Goal, Outcome, Phase, Process, TrialState
from tuneyard.core.resources import MEMORY, Need, Request, Share
from tuneyard.core.starting import admit, serve, unblock_claims
from tuneyard.core.state import Rules, State

_RECONFIGURED = "restarts with its new config"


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
        self.parking = self._state.parking

    @property
    def draining(self) -> bool:
        return self._state.draining

    @property
    def idle(self) -> bool:
        """Whether nothing will happen unless a trial is submitted, resumed or stopped."""
        return not self._state.admission and self._state.is_still()

    def has_processes(self) -> bool:
        return bool(self.running or self.parking)

    def has_hopeless_service(self) -> bool:
        """Whether a service waits for room that only trials can make."""
        state = self._state
        waiting = [claim for claim in state.admission.claims if claim.owner is None]
        if not waiting or (state.starved and state.running):
            return bool(waiting)
        with self.ledger.supposing(released=self.ledger.withheld()):
            return not all(map(state.admission.find_claim, waiting))

    def count_active(self) -> int:
        """The processes that are neither resting in a pause nor waiting for a claim."""
        at_work = [p for _, p in self._state.processes() if p.parked or not p.awaited]
        return len(at_work) - len(self.parking.resting())

    def expects(self, trial: int, attempt: int) -> bool:
        """Whether a report from this attempt still counts."""
        process = self._process(trial, attempt)
        return process is not None and not process.dismissed

    def has_room(self, request: Request) -> bool:
        """Whether a new trial with this request should be made now."""
        state = self._state
        if state.draining or state.slots() == 0:
            return False
        reclaimable = [s for _, process in state.parking.reclaimable() for s in process.holdings()]
        fits = state.admission.has_room(request, reclaimable)
        return fits and not state.parking.is_crowded(len(state.running))

    def owner_of(self, claim: int) -> int | None:
        owner = self._state.claims[claim].owner if claim in self._state.claims else None
        return owner.number if owner else None

    def is_revocable(self, trial: int) -> bool:
        process = self.trials[trial].process
        return process is not None and self.ledger.nodes[process.told.node].revocable

    def why_waiting(self, trial: TrialState | None, upcoming: Request) -> str:
        """What a trial waits for or, with None, what the next one would."""
        return wait_reasons.why_waiting(self._state, trial, upcoming)

    def owed(self) -> list[Share]:
        """What we hold beyond our grants, on each node."""
        return [recalls.owed(self._state, node) for node in self.ledger.nodes]

    def balance(self, upcoming: Sequence[Request]) -> tuple[list[Need], list[Share]]:
        return demand.balance(self._state, upcoming)

    def handle(self, event: events.Event) -> list[Command]:
        state = self._state
        match event:
            case events.Reported():
                self._reported(event)
            case events.Exited():
                self._exited(event)
            case events.Submitted():
                self._submitted(event)
            case events.Measured():
                self._measured(event)
            case events.Steered() | events.Resized() | events.Outdated() | events.SaveWanted():
                if trial := self.trials.get(event.trial):
                    state.unsettled[trial] = None
                    self._wish(trial, event)
            case events.Claimed(asker=None):
                claims.ask(state, event, None)
            case events.Claimed():
                if event.asker and self.expects(*event.asker):
                    claims.ask(state, event, self.trials[event.asker[0]])
            case events.Released():
                if claim := state.claims.get(event.claim):
                    claims.release(state, claim)
            case events.Granted():
                self.ledger.grant(event.grant)
                if state.rules.paused_memory is None:
                    self.parking.budget += event.grant.amounts.get(MEMORY, 0) // 10
                state.stirred = True
            case events.Occupied():
                self.ledger.occupy(event.share)
                state.stirred = True
            case events.Withheld(share=share, recall=recall):
                self.ledger.withhold(share)
                self.ledger.nodes[share.node].late = event.late
                state.stirred = True
                if recall:
                    state.recalls[share.node] = recall
                    recalls.waive_safety(state, self.trials.values())
                elif state.recalls.pop(share.node, None):
                    recalls.lift(state, share.node)
            case events.Idle():
                for trial, process in self.parking.resting():
                    if process.told.node == event.node and process.storable:
                        state.evict(trial, process, "stored, so that its idle node can go")
            case events.Starved():
                state.starved, state.stirred = event.starved, True
            case events.Seated():
                self.ledger.set_seats(event.node, event.card, event.seats)
                state.stirred = True
            case events.Draining():
                state.draining = True
                state.unsettled.update(dict.fromkeys(self.trials.values()))
            case _:
                assert_never(event)
        return self._take_commands()

    def decide(self) -> list[Command]:
        state = self._state
        self._come_to_rest()
        for node, recall in state.recalls.items():
            recalls.vacate(state, node, recall)
            self._come_to_rest()
        while state.admission.claims:
            unblock_claims(state)
            if not (state.unsettled or state.stirred):
                break
            self._come_to_rest()
        return self._take_commands()

    def place_claims(self) -> list[Command]:
        """Place the claims that fit as things stand, and decide nothing else."""
        serve(self._state, 0, in_order=True)
        return self._take_commands()

    def _come_to_rest(self) -> None:
        state = self._state
        while state.unsettled or state.stirred:
            # Growth is booked first, so that a trial learns of it in this very answer.
            if state.stirred:
                state.stirred = False
                admit(state)
            unsettled, state.unsettled = state.unsettled, {}
            for trial in unsettled:
                if trial.process:
                    settle(state, trial, trial.process)

    def _submitted(self, event: events.Submitted) -> None:
        trial = TrialState(event.trial, event.request, event.attempt, event.failures, event.goal)
        self.trials[trial.number] = trial
        if trial.goal is Goal.STOP:
            self._state.change(trial, Phase.DONE, "stopped")
        else:
            self._state.rest(trial, "restored" if trial.attempt else "")

    def _reported(self, event: events.Reported) -> None:
        process = self._process(event.trial, event.attempt)
        if process is None or process.dismissed:
            return
        process.saved, process.can_save = event.saved, event.can_save and not process.frozen
        process.at_risk = event.at_risk
        self.trials[event.trial].has_saved |= event.saved or event.can_save
        self.trials[event.trial].fruitless *= not event.saved
        if process.mid_step:  # It crossed with the order to freeze, whose reply is still to come.
            process.mid_step = False
            return
        process.waiting, process.busy = True, False
        process.save_wanted &= not event.saved
        if not (process.parked or process.has_workers) and process.held != process.told:
            # Only now is it sure to have let go of what lies beyond the share that it was told.
            target, kept = process.target, process.told
            if target and process.held.covers(target):
                kept = kept.union(target)
            self._state.rebook(process, kept)
        self._state.unsettled[self.trials[event.trial]] = None
        if process.parked:
            self._state.stirred = True
            self._state.revisit_waiting()

    def _measured(self, event: events.Measured) -> None:
        process = self._process(event.trial, event.attempt)
        if process and not process.dismissed:
            trial = self.trials[event.trial]
            process.waiting, process.busy, process.footprint = True, False, event.footprint
            if not event.footprint.suspended:
                self.parking.refund(trial)
            self._state.stirred |= process.asking
            self._state.unsettled[trial] = None
            self._state.revisit_waiting()

    def _wish(
        self,
        trial: TrialState,
        event: events.Steered | events.Resized | events.Outdated | events.SaveWanted,
    ) -> None:
        state, process = self._state, trial.process
        match event:
            case events.Steered(goal=goal) if trial.goal not in (goal, Goal.STOP):
                trial.goal = goal
                if process is None and goal is Goal.STOP:
                    state.change(trial, Phase.DONE, "stopped")
                elif process is None:
                    state.rest(trial, "resumed" if goal is Goal.RUN else "paused")
                elif process.parked:
                    # At once, or the next admission could wake it, or pass it by.
                    settle(state, trial, process)
            case events.Resized(request=request):
                self._resize(trial, request)
            case events.Outdated(replaced=replaced) if process and not process.dismissed:
                process.unwanted = _RECONFIGURED
                if replaced:
                    state.dismiss(trial, process, "restarts from another trial's checkpoint")
            case events.SaveWanted() if process:
                process.save_wanted = not (process.waiting and process.saved)

    def _resize(self, trial: TrialState, request: Request) -> None:
        state, process = self._state, trial.process
        if reason := self.ledger.why_never(request):
            state.commands.append(Warned(trial.number, "resize", f"keeps its share: {reason}."))
            return
        trial.request, state.stirred = request, True
        if process:
            target = process.told.resized(request)
            process.target = target if target is not None and self.ledger.allows(target) else None
            state.admission.grow(trial)

    def _exited(self, event: events.Exited) -> None:
        state, process = self._state, self._process(event.trial, event.attempt)
        if process is None:
            return
        trial, outcome = self.trials[event.trial], event.outcome
        trial.process, state.stirred = None, True
        self.ledger.release(process.held)
        claims.release_all(state, trial, process)
        state.stop_running(trial)
        self.parking.refund(trial)
        state.revisit_waiting()
        finished = outcome is Outcome.RETURNED and not process.dismissed
        cut_short = not finished and trial.goal is not Goal.STOP
        lost = not (process.saved and process.dismissed_waiting)
        if process.recalled and cut_short:
            how = "killed" if lost else "stored"
            state.commands.append(Evicted(trial.number, process.recalled, how, lost))
        taken = cut_short and lost and (process.recalled or outcome is Outcome.LOST)
        if finished:
            state.change(trial, Phase.DONE, "finished")
        elif taken and not recalls.note_loss(state, trial, process):
            state.change(
                trial, Phase.FAILED, f"it reaches no checkpoint in time ({process.recalled})"
            )
        elif self._is_failure(process, outcome):
            self._fail(trial)
        elif trial.goal is Goal.STOP:
            state.change(trial, Phase.DONE, "stopped")
        elif process.dismissed:
            restarted = trial.reason == RESIZED or process.unwanted == _RECONFIGURED
            state.rest(trial, trial.reason, Rank.RESTARTED if restarted else Rank.STARTED)
        else:
            state.rest(trial, INTERRUPTED if self.draining else "lost its process", Rank.RESTARTED)

    def _is_failure(self, process: Process, outcome: Outcome) -> bool:
        # Whoever signals the driver to drain often signals every process under it too.
        # The same goes for a job that is being preempted.
        if self.draining or outcome is Outcome.LOST or process.recalled:
            return False
        if outcome is Outcome.RAISED:
            return True
        return not (process.dismissed or (process.parked and process.saved))

    def _fail(self, trial: TrialState) -> None:
        trial.failures += 1
        allowed = self._state.rules.max_failures
        if trial.goal is not Goal.STOP and (allowed < 0 or trial.failures <= allowed):
            self._state.rest(trial, f"retry after failure {trial.failures}", failed=True)
        else:
            self._state.change(trial, Phase.FAILED, f"failure {trial.failures}", failed=True)

    def _process(self, number: int, attempt: int) -> Process | None:
        trial = self.trials.get(number)
        return trial.process if trial and trial.attempt == attempt else None

    def _take_commands(self) -> list[Command]:
        commands, self._state.commands = self._state.commands, []
        return commands
