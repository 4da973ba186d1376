"""The core against a model of its agents, which keeps books of its own."""

import itertools
from collections import Counter
from dataclasses import dataclass, field

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tuneyard.core import commands, events
from tuneyard.core.lifecycle import Footprint, Goal, Outcome, Phase, Purpose
from tuneyard.core.machine import Core
from tuneyard.core.resources import Grant, Request, Share
from tuneyard.core.state import Rules

PIECES = [(), (), (150,), (400,), (600,), (1000,), (1000, 1000), (600, 600)]
PURPOSES = [Purpose.WORKERS, Purpose.WORKERS, Purpose.SERVICE, Purpose.TRIAL_SERVICE]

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
recalls = st.sampled_from(
    [
        None,
        *(
            events.Recall("recalled", whole, late)
            for whole in (False, True)
            for late in (False, True)
        ),
    ]
)
nodes = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 2)), min_size=1, max_size=2)
picks = st.integers(0, 100)
goals = st.sampled_from([Goal.RUN, Goal.PAUSE, Goal.PAUSE, Goal.STOP])
alive = precondition(lambda self: self.processes)


@dataclass
class Process:
    attempt: int
    share: Share
    size: int
    on_gpu: bool
    doing: object = "working"
    """That, "waiting", "leaving", or the order that it is carrying out."""
    saved: bool = False
    can_save: bool = False
    parked: bool = False
    suspended: bool = False
    replaced: bool = False
    mid_step: bool = False
    asking: bool = False
    workers: int | None = None
    below: dict = field(default_factory=dict)
    """The shares of each placed claim of its own."""
    awaited: set = field(default_factory=set)
    """The services that its workers wait for."""

    def holds(self):
        if self.parked:
            return {"memory": min(self.size, self.share.amounts.get("memory", 0))}
        share = self.share.without_cpu() if self.asking or self.workers else self.share
        if isinstance(self.doing, commands.Reshare):
            share = share.union(self.doing.share)
        return {**share.amounts, **share.gpus}


class Cluster(RuleBasedStateMachine):
    @initialize(
        nodes=nodes,
        first=st.lists(requests, max_size=6),
        rules=st.builds(
            Rules,
            st.none() | st.integers(1, 3),
            st.integers(0, 2),
            st.booleans(),
            st.sampled_from([0, 4, 8, 100]),
        ),
    )
    def boot(self, nodes, first, rules):
        self.core, self.rules = Core(rules), rules
        self.count, self.processes, self.final, self.stopped = 0, {}, {}, set()
        self.failures, self.claims, self.services, self.sacrificed = Counter(), {}, {}, set()
        self.grants = [
            Grant(f"n{n}", {"CPU": cpus * 1000, "memory": 8}, {f"g{g}": 1000 for g in range(gpus)})
            for n, (cpus, gpus) in enumerate(nodes)
        ]
        for grant in self.grants:
            self.tell(events.Granted(grant))
        for request in first:
            self.submit(request)
        self.decide()

    def tell(self, event):
        self.obey(self.core.handle(event))

    def obey(self, orders):
        for order in orders:
            if isinstance(order, commands.Placed | commands.Refused):
                self.concluded(order)
                continue
            if isinstance(order, commands.Displaced):
                continue
            assert order.trial not in self.final
            process = self.processes.get(order.trial)
            match order:
                case commands.Changed():
                    self.changed(order, process)
                case commands.Start(trial, attempt, share):
                    assert process is None
                    request = self.core.trials[trial].request
                    assert share.amounts == request.amounts
                    assert sum(share.gpus.values()) == sum(request.gpus)
                    on_gpu = bool(share.gpus) and trial % 3 > 0
                    self.processes[trial] = Process(attempt, share, 1 + trial % 3, on_gpu)
                case commands.Dismiss() if process.doing == "leaving":
                    assert order.at_once
                case commands.Freeze():
                    assert process.doing == "working"
                    process.doing, process.mid_step = order, True
                case commands.Thaw():
                    assert (process.doing, process.suspended) == ("waiting", False)
                    process.doing, process.mid_step = "working", False
                case commands.Dismiss():
                    assert order.waiting == (process.doing == "waiting" and not process.mid_step)
                    no_work_is_lost = process.saved or process.replaced
                    assert no_work_is_lost or order.trial in self.stopped | self.sacrificed
                    self.sacrificed.discard(order.trial)
                    process.doing = "leaving"
                case (
                    commands.WantCheckpoint()
                    | commands.Warned()
                    | commands.Unpaused()
                    | commands.Evicted()
                ):
                    pass
                case commands.Answer() if process.workers:
                    process.awaited.clear()
                case commands.Answer():
                    assert (process.doing, process.asking) == ("waiting", True)
                    assert (process.parked, process.suspended) == (False, False)
                    process.doing, process.asking = "working", False
                case _:
                    assert (process.doing, process.attempt) == ("waiting", order.attempt)
                    assert process.suspended == isinstance(order, commands.Restore)
                    assert not process.parked or isinstance(order, commands.Save)
                    process.doing = order
                    if isinstance(order, commands.Proceed):
                        process.doing, process.saved = "working", False

    def concluded(self, order):
        trial, purpose, wanted = self.claims[order.claim]
        if isinstance(order, commands.Refused):
            return
        assert [sum(s.gpus.values()) for s in order.shares] == [sum(r.gpus) for r in wanted]
        if purpose is Purpose.SERVICE:
            self.services[order.claim] = order.shares
            return
        process = self.processes[trial]
        process.below[order.claim] = order.shares
        if purpose is Purpose.WORKERS:
            assert (process.doing, process.parked, process.suspended) == ("waiting", False, False)
            process.doing, process.asking, process.workers = "working", False, order.claim

    def changed(self, change, process):
        if "break a deadlock with" in change.reason and change.phase is Phase.LEAVING:
            assert not any(map(self.is_at_work, self.processes.values()))
            self.sacrificed.add(change.trial)
        if "there no longer" in change.reason or change.reason.startswith("killed"):
            self.sacrificed.add(change.trial)
        self.failures[change.trial] += change.failed
        if change.phase in (Phase.DONE, Phase.FAILED):
            assert process is None
            self.final[change.trial] = change.phase
        elif process and change.phase is not Phase.LEAVING:
            process.parked = change.phase is not Phase.RUNNING
            assert not process.parked or process.suspended or not process.on_gpu

    def pick(self, index, wanted=lambda process: True):
        trials = [trial for trial, process in self.processes.items() if wanted(process)]
        return trials[index % len(trials)] if trials else None

    def is_at_work(self, process):
        return process.doing != "waiting" and not (process.doing == "working" and process.awaited)

    def feasible(self, request):
        return any(
            all(amount <= grant.amounts[name] for name, amount in request.amounts.items())
            and len(request.gpus) <= len(grant.gpus)
            for grant in self.grants
        )

    @rule(request=requests)
    def submit(self, request):
        self.count += 1
        self.tell(events.Submitted(self.count - 1, request))
        assert self.services or (self.count - 1 in self.final) == (not self.feasible(request))

    @rule()
    def decide(self):
        self.obey(self.core.decide())
        self.core.balance([])
        at_work = any(map(self.is_at_work, self.processes.values()))
        if not at_work and not self.core.ledger.withheld():
            # Nothing more will happen, so only the scheduler may be what they wait for.
            assert all(trial.phase is Phase.PAUSED for trial in self.core.trials.values())
            assert self.core.idle

    @alive
    @rule(index=picks, saved=st.booleans(), can_save=st.booleans(), goal=goals, then=picks)
    def report(self, index, saved, can_save, goal, then):
        if (trial := self.pick(index, lambda process: process.doing == "working")) is not None:
            process = self.processes[trial]
            can_save &= not process.workers
            process.doing, process.saved, process.can_save = "waiting", saved, can_save
            self.tell(events.Reported(trial, process.attempt, saved, can_save))
            self.steer(trial, goal)
            for _ in range(then % 4):
                self.decide()
                self.carry_out(index, works=True)

    @alive
    @rule(index=picks, works=st.booleans())
    def carry_out(self, index, works):
        trial = self.pick(index, lambda process: process.doing not in ("working", "waiting"))
        if trial is None:
            return
        process = self.processes[trial]
        order, process.doing = process.doing, "waiting"
        if order == "leaving":
            self.tell(events.Exited(trial, self.processes.pop(trial).attempt, Outcome.DISMISSED))
        elif isinstance(order, commands.Save | commands.Reshare):
            if isinstance(order, commands.Save):
                process.saved = process.can_save = works
            else:
                process.share = order.share
            self.tell(events.Reported(trial, process.attempt, process.saved, process.can_save))
        else:
            process.suspended = works and isinstance(order, commands.Suspend)
            gpu = int(process.on_gpu)
            footprint = Footprint(process.size - gpu, gpu, works, process.suspended)
            self.tell(events.Measured(trial, process.attempt, footprint))

    @alive
    @rule(index=picks, purpose=st.sampled_from(PURPOSES), wanted=gangs, again=st.booleans())
    def claim(self, index, purpose, wanted, again):
        trial = self.pick(index, lambda process: process.doing == "working")
        if trial is None or (self.processes[trial].workers and purpose is Purpose.WORKERS):
            return
        process, number = self.processes[trial], len(self.claims) + 1
        wanted = tuple(wanted if purpose is Purpose.WORKERS else wanted[:1])
        pending = [c.number for c in self.core._state.admission.claims if c.owner is None]
        if again and pending and purpose is Purpose.SERVICE:
            number = pending[0]
        self.claims.setdefault(number, (trial, purpose, wanted))
        if process.workers:
            process.awaited.add(number)
        else:
            process.doing, process.asking, process.saved = "waiting", True, False
        self.tell(events.Claimed(number, purpose, wanted, (trial, process.attempt)))
        self.decide()

    @alive
    @rule(index=picks)
    def disband(self, index):
        trial = self.pick(index, lambda process: process.doing == "working" and process.workers)
        if trial is not None:
            process = self.processes[trial]
            claim, process.workers = process.workers, None
            process.doing, process.asking, process.saved = "waiting", True, False
            process.awaited.clear()
            del process.below[claim]
            self.tell(events.Released(claim))

    @rule(index=picks, part=st.sampled_from([{}, {"CPU": 1000}, {"g0": 1000}]), how=recalls)
    def recall(self, index, part, how):
        grant = self.grants[index % len(self.grants)]
        share = Share(
            grant.node,
            *({k: n for k, n in part.items() if k in kind} for kind in (grant.amounts, grant.gpus)),
        )
        if how and how.whole_node:
            share = grant
        self.tell(events.Withheld(share, how if share else None))
        self.decide()
        if share and how and how.overdue:
            holders = (p for p in self.processes.values() if p.share.node == grant.node)
            assert share is not grant or all(process.doing == "leaving" for process in holders)

    @precondition(lambda self: self.services)
    @rule()
    def end_service(self):
        self.tell(events.Released(self.services.popitem()[0]))

    @alive
    @rule(index=picks, outcome=st.sampled_from(Outcome))
    def exit(self, index, outcome):
        trial = self.pick(index)
        self.tell(events.Exited(trial, self.processes.pop(trial).attempt, outcome))

    @alive
    @rule(index=picks)
    def late_messages(self, index):
        trial = self.pick(index)
        old = self.processes[trial].attempt - 1
        assert not self.core.expects(trial, old)
        assert not self.core.handle(events.Reported(trial, old, saved=True))
        assert not self.core.handle(events.Exited(trial, old, Outcome.DIED))

    @rule(trial=st.integers(0, 8), goal=goals)
    def steer(self, trial, goal):
        if goal is Goal.STOP and trial < self.count:
            self.stopped.add(trial)
        self.tell(events.Steered(trial, goal))

    @rule(trial=st.integers(0, 8), request=requests)
    def resize(self, trial, request):
        self.tell(events.Resized(trial, request))

    @alive
    @rule(index=picks, piece=st.sampled_from([150, 600, 1000]), memory=st.sampled_from([1, 7]))
    def resize_in_place(self, index, piece, memory):
        trial = self.pick(index)
        share = self.processes[trial].share
        request = Request({**share.amounts, "memory": memory}, (piece,) * len(share.gpus))
        self.tell(events.Resized(trial, request))

    @alive
    @rule(index=picks, how=st.sampled_from(["clone", "config", "save"]))
    def exploit(self, index, how):
        trial = self.pick(index)
        self.processes[trial].replaced |= how == "clone"
        wish = events.Outdated(trial, how == "clone")
        self.tell(events.SaveWanted(trial) if how == "save" else wish)

    @invariant()
    def nothing_is_overbooked(self):
        for grant in self.grants:
            held = Counter()
            for process in self.processes.values():
                if process.share.node == grant.node:
                    held.update(process.holds())
            below = [
                claim for process in self.processes.values() for claim in process.below.values()
            ]
            for share in itertools.chain(*below, *self.services.values()):
                if share.node == grant.node:
                    held.update({**share.amounts, **share.gpus})
            assert held <= Counter({**grant.amounts, **grant.gpus})

    @invariant()
    def the_rules_are_kept(self):
        parked = [process.size for process in self.processes.values() if process.parked]
        assert sum(parked) <= self.rules.paused_memory
        assert len(self.processes) - len(parked) <= (self.rules.max_running or self.count)
        assert max(self.failures.values(), default=0) <= self.rules.max_failures + 1

    def teardown(self):
        """With every pause lifted and every step the last, all must come to an end."""
        if not hasattr(self, "core"):
            return
        for grant in self.grants:
            self.tell(events.Withheld(Share(grant.node)))
        for trial in range(self.count):
            self.steer(trial, Goal.RUN)
        for _ in range(20 * self.count + 1):
            self.decide()
            self.nothing_is_overbooked()
            self.carry_out(0, works=True)
            if (
                trial := self.pick(0, lambda p: p.doing == "working" and not p.awaited)
            ) is not None:
                attempt = self.processes.pop(trial).attempt
                self.tell(events.Exited(trial, attempt, Outcome.RETURNED))
        assert len(self.final) == self.count
        self.decide()
        while self.services:
            self.end_service()
        assert not self.core._state.claims
        assert all(node.free == node.total for node in self.core.ledger.nodes.values())
        assert self.core.parking.used == 0


TestCluster = Cluster.TestCase
TestCluster.settings = settings(max_examples=300, stateful_step_count=60)
