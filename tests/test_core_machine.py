"""Random events of every kind against the core: nothing is overbooked, nothing waits for ever."""

import math
import typing
from collections import Counter

from core_model import CHECKPOINT_SIZE, Cluster
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tuneyard.core import commands, events, lifecycle, state
from tuneyard.core.lifecycle import Outcome, Phase
from tuneyard.core.reasons import Purpose, Verbatim
from tuneyard.core.records import PausedBy, Report
from tuneyard.core.resources import Grant, Request, Share
from tuneyard.core.state import Rules
from tuneyard.ui.reasons import describe

PIECES = [(), (), (150,), (400,), (600,), (1000,), (1000, 1000), (600, 600)]
PURPOSES = [Purpose.WORKERS, Purpose.WORKERS, Purpose.SERVICE, Purpose.TRIAL_SERVICE]
RECALLS = [
    events.Recall(Verbatim("recalled"), whole_node, overdue)
    for whole_node in (False, True)
    for overdue in (False, True)
]
PARTS = [{}, {"CPU": 1000}, {"g0": 1000}]

requests = st.builds(
    lambda cpu, memory, gpus: Request({"CPU": cpu} | ({"memory": memory} if memory else {}), gpus),
    st.sampled_from([500, 1000, 1000, 2000, 4000]),
    st.sampled_from([0, 3, 6]),
    st.sampled_from(PIECES),
)
gangs = st.lists(
    st.sampled_from([Request({"CPU": 1000}), Request(gpus=(400,)), Request({"memory": 3})]),
    min_size=1,
    max_size=3,
)
rules = st.builds(
    Rules,
    max_running=st.none() | st.integers(1, 3),
    max_failures=st.integers(0, 2),
    save_at_end=st.booleans(),
    paused_memory=st.sampled_from([None, 0, 4, 8, 100]),
    num_to_keep=st.sampled_from([None, 1]),
    max_total_size=st.sampled_from([None, 4, 12]),
)
nodes = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 2)), min_size=1, max_size=2)
reports = st.builds(
    Report,
    saved=st.booleans(),
    can_save=st.booleans(),
    uses_old_cpus=st.sampled_from([False, False, True]),
)
verdicts = st.sampled_from([events.Resumed, events.Paused, events.Paused, events.Stopped])
picks, trials = st.integers(0, 100), st.integers(0, 8)
alive = precondition(lambda self: self.cluster.processes)

SENT = set()


class Experiment(RuleBasedStateMachine):
    @initialize(nodes=nodes, first=st.lists(requests, max_size=6), rules=rules)
    def boot(self, nodes, first, rules):
        grants = [
            Grant(f"n{n}", {"CPU": cpus * 1000, "memory": 10}, {f"g{g}": 1000 for g in range(gpus)})
            for n, (cpus, gpus) in enumerate(nodes)
        ]
        self.cluster = Cluster(rules, grants, SENT)
        self.core, self.tell = self.cluster.core, self.cluster.tell
        self.processes, self.count = self.cluster.processes, 0
        for request in first:
            self.submit(request)
        self.decide()

    def pick(self, index, wanted=lambda process: True):
        found = [trial for trial, process in self.processes.items() if wanted(process)]
        return found[index % len(found)] if found else None

    def pick_part(self, index, part):
        grant = self.cluster.grants[index % len(self.cluster.grants)]
        kinds = (
            {k: n for k, n in part.items() if k in kind} for kind in (grant.amounts, grant.gpus)
        )
        return grant, Share(grant.node, *kinds)

    def is_hindered(self):
        """Whether something outside the experiment keeps trials from running."""
        nodes = self.core.ledger.nodes.values()
        return self.core.ledger.withheld() or any(node.external for node in nodes)

    @rule()
    def decide(self):
        self.cluster.decide()
        assert not self.core.needs_decision()
        self.core.balance([Request({"CPU": 1000})])
        for trial in self.core.trials.values():
            assert describe(self.core.why_waiting(trial)) or trial.phase is Phase.RUNNING
        if self.cluster.is_active() or self.is_hindered() or self.core.draining:
            return
        # Nothing more will happen by itself, so only a pause or the disk may be what they wait for.
        on_disk = any(process.disk == "asked" for process in self.processes.values())
        assert on_disk or all(trial.phase is Phase.PAUSED for trial in self.core.trials.values())

    # What policies and the user do.

    @rule(request=requests)
    def submit(self, request):
        self.count += 1
        self.tell(events.Submitted(self.count - 1, request))
        could_fit = any(
            all(amount <= grant.amounts[name] for name, amount in request.amounts.items())
            and len(request.gpus) <= len(grant.gpus)
            for grant in self.cluster.grants
        )
        assert self.cluster.services or (self.count - 1 in self.cluster.final) != could_fit

    @rule(request=requests, paused=st.booleans())
    def restore(self, request, paused):
        self.count += 1
        self.tell(events.CheckpointsListed(self.count - 1, (), None))
        paused_by = PausedBy.SCHEDULER if paused else PausedBy.NOBODY
        self.tell(events.Submitted(self.count - 1, request, attempt=1, paused_by=paused_by))

    @rule(trial=trials, verdict=verdicts)
    def schedule(self, trial, verdict):
        self.tell(verdict(trial))

    @rule(trial=st.none() | trials, verb=st.sampled_from([events.Paused, events.Resumed]))
    def user_pauses_or_resumes(self, trial, verb):
        self.tell(verb(trial, PausedBy.USER))

    @precondition(lambda self: self.count > 4)
    @rule(event=st.sampled_from([events.Draining(), events.Stopped(None), events.Stalled(0)]))
    def steer_the_experiment(self, event):
        if not isinstance(event, events.Stalled) or self.core.is_stalled(lambda: None):
            self.tell(event)

    @rule(trial=st.none() | trials)
    def grace_expires(self, trial):
        self.tell(events.GraceExpired(trial))

    @rule(trial=trials, request=requests, score=st.integers(0, 3))
    def resize(self, trial, request, score):
        self.tell(events.Resized(trial, request))
        self.tell(events.Scored(trial, score))

    @alive
    @rule(index=picks, piece=st.sampled_from([150, 600, 1000]), memory=st.sampled_from([1, 7]))
    def resize_in_place(self, index, piece, memory):
        trial = self.pick(index)
        share = self.processes[trial].share
        request = Request({**share.amounts, "memory": memory}, (piece,) * len(share.gpus))
        self.tell(events.Resized(trial, request))

    @alive
    @rule(
        index=picks, edit=st.sampled_from([events.Cloned, events.Reconfigured, events.SaveWanted])
    )
    def edit(self, index, edit):
        self.tell(edit(self.pick(index)))

    @alive
    @rule(index=picks)
    def slow_callback(self, index):
        self.cluster.decide(urgent=True)
        if (trial := self.pick(index, lambda process: process.unsent)) is not None:
            order = self.processes[trial].unsent
            self.tell(events.Delayed(trial, order.attempt, isinstance(order, commands.Proceed)))
            self.cluster.decide(urgent=True)

    # What processes do.

    @alive
    @rule(index=picks, report=reports, verdict=verdicts, then=picks)
    def report(self, index, report, verdict, then):
        def can_report(process):  # A report may be on its way when the order to freeze is given.
            is_freezing = isinstance(process.doing, commands.Freeze) and not process.in_report
            return process.disk != "asked" and (process.doing == "working" or is_freezing)

        if (trial := self.pick(index, can_report)) is not None:
            can_save = report.can_save and not self.processes[trial].workers
            self.cluster.report(trial, Report(report.saved, can_save, 0, report.uses_old_cpus))
            self.tell(verdict(trial))
            for _ in range(then % 4):
                self.decide()
                self.carry_out(index, works=True)

    @alive
    @rule(index=picks, works=st.booleans())
    def carry_out(self, index, works):
        trial = self.pick(index, lambda process: process.doing not in ("working", "waiting"))
        if trial is not None:
            if isinstance(self.processes[trial].unsent, commands.Start):
                self.processes[trial].unsent = None
            self.cluster.carry_out(trial, works)

    @alive
    @rule(index=picks, known=st.booleans())
    def ask_for_disk(self, index, known):
        trial = self.pick(index, lambda process: process.doing == "working" and not process.disk)
        if trial is not None:
            process = self.processes[trial]
            process.disk, process.unsent = "asked", None
            # Of the very first checkpoint, a size that is not known cannot be budgeted.
            size = CHECKPOINT_SIZE if known or not self.cluster.checkpoints else None
            self.tell(events.DiskRequested(trial, process.attempt, size))
            self.decide()
            if process.doing == "working" and process.disk == "writing":
                self.cluster.report(trial, Report(saved=True))

    @alive
    @rule(index=picks, purpose=st.sampled_from(PURPOSES), wanted=gangs, again=st.booleans())
    def claim(self, index, purpose, wanted, again):
        trial = self.pick(index, lambda process: process.doing == "working" and not process.disk)
        if trial is None or (self.processes[trial].workers and purpose is Purpose.WORKERS):
            return
        process, number = self.processes[trial], len(self.cluster.claims) + 1
        wanted = tuple(wanted if purpose is Purpose.WORKERS else wanted[:1])
        pending = [c.number for c in self.core._state.admission.claims if c.owner is None]
        if again and pending and purpose is Purpose.SERVICE:
            number = pending[0]
        self.cluster.claims.setdefault(number, (trial, purpose, wanted))
        process.unsent = None
        if process.workers:
            process.awaited.add(number)
        else:
            process.doing, process.in_request = "waiting", True
        self.tell(events.Claimed(number, purpose, wanted, (trial, process.attempt)))
        self.decide()

    @alive
    @rule(index=picks)
    def end_workers(self, index):
        trial = self.pick(index, lambda p: p.doing == "working" and p.workers and not p.disk)
        if trial is not None:
            process = self.processes[trial]
            claim, process.workers, process.unsent = process.workers, None, None
            process.doing, process.in_request = "waiting", True
            process.awaited.clear()
            del process.below[claim]
            self.tell(events.Released(claim))

    @alive
    @rule(index=picks, event=st.sampled_from([events.Returned, events.ChildLost]))
    def return_or_lose_a_child(self, index, event):
        if (trial := self.pick(index, lambda process: process.is_stepping)) is not None:
            process = self.processes[trial]
            process.doing, process.unsent = "leaving", None
            self.tell(event(trial, process.attempt))

    @alive
    @rule(
        index=picks,
        outcome=st.sampled_from(Outcome),
        ran_out_of=st.sampled_from([None, None, "memory", "GPU"]),
    )
    def exit(self, index, outcome, ran_out_of):
        trial = self.pick(index)
        has_it = ran_out_of != "GPU" or len(self.processes[trial].share.gpus) == 1
        self.cluster.exit(trial, outcome, ran_out_of if has_it else None)

    @alive
    @rule(index=picks)
    def late_messages(self, index):
        trial = self.pick(index)
        old = self.processes[trial].attempt - 1
        assert not self.core.expects(trial, old)
        assert not self.core.handle(events.Reported(trial, old, Report(saved=True)))
        assert not self.core.handle(events.Exited(trial, old, Outcome.DIED))

    @precondition(lambda self: self.cluster.services)
    @rule(outcome=st.sampled_from([None, Outcome.DIED, Outcome.LOST]), saves=st.booleans())
    def end_service(self, outcome, saves):
        claim = next(iter(self.cluster.services))
        if outcome:
            self.tell(events.ServiceExited(claim, 0, outcome, was_ready=True, saves=saves))
        else:
            del self.cluster.services[claim]
            self.tell(events.Released(claim))

    # What engines do.

    @rule(index=picks, part=st.sampled_from(PARTS), how=st.sampled_from([None, *RECALLS]))
    def recall(self, index, part, how):
        grant, share = self.pick_part(index, part)
        share = grant if how and how.whole_node else share
        self.tell(events.Withheld(share, how if share else None))
        self.cluster.decide(urgent=index % 3 == 0)
        if how and how.whole_node and how.overdue:
            on_it = (p for p in self.processes.values() if p.share.node == grant.node)
            assert all(process.doing == "leaving" for process in on_it)

    @rule(index=picks, part=st.sampled_from([{}, {}, {"memory": 4}, {"g0": 500}]))
    def other_programs_take_memory(self, index, part):
        self.tell(events.Occupied(self.pick_part(index, part)[1]))

    @rule(index=picks, starved=st.booleans(), limit=st.integers(1, 3))
    def engine_news(self, index, starved, limit):
        node = self.pick_part(index, {})[0].node
        news = events.Idle(node), events.Starved(starved), events.CardLimited(node, "g0", limit)
        self.tell(news[index // 2 % 3])

    @invariant()
    def nothing_is_overbooked(self):
        for grant in self.cluster.grants:
            assert self.cluster.held_on(grant.node) <= Counter({**grant.amounts, **grant.gpus})

    @invariant()
    def the_rules_are_kept(self):
        cluster, rules = self.cluster, self.cluster.rules
        parked = [process for process in self.processes.values() if process.parked]
        if rules.paused_memory is None:
            for grant in cluster.grants:
                assert sum(p.size for p in parked if p.share.node == grant.node) <= 1
        else:
            assert sum(process.size for process in parked) <= rules.paused_memory
        assert len(self.processes) - len(parked) <= (rules.max_running or self.count)
        assert max(cluster.failures.values(), default=0) <= rules.max_failures + 1
        writing = sum(p.disk == "writing" and p.doing != "leaving" for p in self.processes.values())
        on_disk = (len(cluster.checkpoints) + writing) * CHECKPOINT_SIZE
        assert on_disk <= (rules.max_total_size or math.inf)

    def run_to_the_end(self):
        """Every step is its trial's last, and the scheduler never speaks again."""
        for _ in range(20 * self.count + 1):
            self.decide()
            self.nothing_is_overbooked()
            if self.core.is_stalled(lambda: None):
                self.tell(events.Stalled(math.inf))
            self.carry_out(0, works=True)
            trial = self.pick(0, lambda process: process.will_act and process.doing == "working")
            if trial is not None:
                self.cluster.exit(trial, Outcome.RETURNED)

    def teardown(self):
        """When events stop, every trial ends, unless the user holds the experiment up."""
        if not hasattr(self, "cluster"):
            return
        cluster, core = self.cluster, self.core
        for grant in cluster.grants:
            self.tell(events.Withheld(Share(grant.node)))
            self.tell(events.Occupied(Share(grant.node)))
        self.run_to_the_end()
        if core.draining:
            self.tell(events.GraceExpired(None))
        elif not cluster.out_of_disk:
            held = any(PausedBy.USER in trial.paused_by for trial in core.trials.values())
            assert not core.trials or held or core.no_new_trials
        self.tell(events.Resumed(None, PausedBy.USER))
        self.run_to_the_end()
        if cluster.out_of_disk:  # The run ends with an error.
            return
        assert not core.has_processes()
        assert core.draining or len(cluster.final) == self.count
        while cluster.services:
            self.end_service(None, saves=False)
            self.decide()
        assert not core._state.claims
        assert all(node.free == node.total for node in core.ledger.nodes.values())
        assert core.paused_memory.usage()[0] == 0


def test_random_events_of_every_kind_keep_the_rules_and_leave_nothing_waiting(monkeypatch):
    moves = set()

    def check_move(old, new):
        moves.add((type(old), type(new)))
        lifecycle.check_move(old, new)

    monkeypatch.setattr(state, "check_move", check_move)
    run_state_machine_as_test(
        Experiment, settings=settings(max_examples=300, stateful_step_count=60)
    )
    assert set(typing.get_args(events.Event)) - SENT == set()
    allowed = {(old, new) for old, news in lifecycle.TRANSITIONS.items() for new in news}
    assert allowed - moves == set()
