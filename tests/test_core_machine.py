"""The core against a model of its agents, which keeps books of its own."""

from collections import Counter
from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tuneyard.core.commands import Changed, Dismiss, Proceed, Save, Start
from tuneyard.core.events import Exited, Granted, Reported, Steered, Submitted
from tuneyard.core.lifecycle import Goal, Outcome, Phase
from tuneyard.core.machine import Core, Rules
from tuneyard.core.resources import Grant, Request, Share

PIECES = [(), (150,), (400,), (600,), (1000,), (1000, 1000), (600, 600)]

requests = st.builds(
    lambda cpu, memory, gpus: Request({"CPU": cpu} | ({"memory": memory} if memory else {}), gpus),
    st.sampled_from([500, 1000, 2000, 4000]),
    st.sampled_from([0, 3, 6]),
    st.sampled_from(PIECES),
)
nodes = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 2)), min_size=1, max_size=2)
picks = st.integers(0, 100)


@dataclass
class Process:
    attempt: int
    share: Share
    state: str = "working"


class Cluster(RuleBasedStateMachine):
    @initialize(
        nodes=nodes,
        cap=st.none() | st.integers(1, 3),
        retries=st.integers(0, 2),
        save=st.booleans(),
    )
    def boot(self, nodes, cap, retries, save):
        self.core = Core(Rules(max_running=cap, max_failures=retries, save_at_end=save))
        self.requests, self.processes, self.final = [], {}, {}
        self.failures = Counter()
        self.grants = [
            Grant(f"n{n}", {"CPU": cpus * 1000, "memory": 8}, {f"g{g}": 1000 for g in range(gpus)})
            for n, (cpus, gpus) in enumerate(nodes)
        ]
        for grant in self.grants:
            self.tell(Granted(grant))

    def tell(self, event):
        self.obey(self.core.handle(event))

    def obey(self, commands):
        for command in commands:
            assert command.trial not in self.final
            process = self.processes.get(command.trial)
            match command:
                case Changed(trial, phase, reason, failed):
                    assert reason
                    self.failures[trial] += failed
                    if phase in (Phase.DONE, Phase.FAILED):
                        assert process is None
                        self.final[trial] = phase
                case Start(trial, attempt, share):
                    assert process is None
                    assert share.amounts == self.requests[trial].amounts
                    assert sum(share.gpus.values()) == sum(self.requests[trial].gpus)
                    self.processes[trial] = Process(attempt, share)
                case Proceed() | Save():
                    assert (process.state, process.attempt) == ("waiting", command.attempt)
                    process.state = "working" if isinstance(command, Proceed) else "saving"
                case Dismiss():
                    assert command.waiting == (process.state == "waiting")
                    process.state = "leaving"

    def pick(self, index, *states):
        trials = [
            t for t, process in self.processes.items() if not states or process.state in states
        ]
        return trials[index % len(trials)] if trials else None

    def feasible(self, request):
        return any(
            all(amount <= grant.amounts[name] for name, amount in request.amounts.items())
            and len(request.gpus) <= len(grant.gpus)
            for grant in self.grants
        )

    @rule(request=requests)
    def submit(self, request):
        self.requests.append(request)
        number = len(self.requests) - 1
        self.tell(Submitted(number, request))
        assert (number in self.final) == (not self.feasible(request))

    @rule()
    def admit(self):
        self.obey(self.core.admit())

    @precondition(lambda self: self.processes)
    @rule(index=picks, saved=st.booleans(), can_save=st.booleans(), goal=st.sampled_from(Goal))
    def report(self, index, saved, can_save, goal):
        if (trial := self.pick(index, "working", "saving")) is not None:
            process = self.processes[trial]
            saved, process.state = saved or process.state == "saving", "waiting"
            self.tell(Reported(trial, process.attempt, saved, can_save, goal))
            assert process.state != "waiting"

    @precondition(lambda self: self.processes)
    @rule(index=picks, outcome=st.sampled_from([Outcome.RETURNED, Outcome.RAISED, Outcome.DIED]))
    def exit(self, index, outcome):
        trial = self.pick(index)
        self.tell(Exited(trial, self.processes.pop(trial).attempt, outcome))

    @precondition(lambda self: self.processes)
    @rule(index=picks)
    def late_messages(self, index):
        trial = self.pick(index)
        old = self.processes[trial].attempt - 1
        assert not self.core.handle(Reported(trial, old, goal=Goal.STOP))
        assert not self.core.handle(Exited(trial, old, Outcome.DIED))

    @precondition(lambda self: self.requests)
    @rule(index=picks, goal=st.sampled_from(Goal))
    def steer(self, index, goal):
        self.tell(Steered(index % len(self.requests), goal))

    @invariant()
    def nothing_is_overbooked(self):
        for grant in self.grants:
            held = Counter()
            for process in self.processes.values():
                if process.share.node == grant.node:
                    held.update({**process.share.amounts, **process.share.gpus})
            assert held <= Counter({**grant.amounts, **grant.gpus})

    @invariant()
    def the_rules_are_kept(self):
        assert len(self.processes) <= (self.core.rules.max_running or len(self.processes))
        assert max(self.failures.values(), default=0) <= self.core.rules.max_failures + 1

    def teardown(self):
        if not hasattr(self, "core"):
            return
        self.admit()
        while self.processes:
            trial = next(iter(self.processes))
            self.tell(Exited(trial, self.processes.pop(trial).attempt, Outcome.RETURNED))
            self.admit()
            self.nothing_is_overbooked()
        assert len(self.final) == len(self.requests)
        assert all(node.free == node.total for node in self.core.ledger.nodes.values())


TestCluster = Cluster.TestCase
TestCluster.settings = settings(max_examples=200, stateful_step_count=50)
