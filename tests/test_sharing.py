"""The pool's policy against clients that leave at any time up to their deadline."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from tuneyard.core.resources import Grant, Request
from tuneyard.quotas.policy import QuotaPolicy
from tuneyard.quotas.teams import Member, QueuedRequest, Team

GRACE = 3

shapes = st.tuples(st.integers(1, 2), st.integers(0, 3))
teams = st.lists(st.tuples(st.integers(0, 3), st.sampled_from([0.5, 1, 3])), min_size=2, max_size=4)
steps = st.lists(
    st.tuples(st.integers(0, 3), st.none() | shapes, st.integers(0, GRACE)), max_size=40
)


class Server:
    def __init__(self, teams, spare=0, min_run=0, **options):
        self.members = [
            Member(
                str(n), Team(str(n), {"GPU": 1000 * quota, "CPU": 3000 * quota}, weight, **options)
            )
            for n, (quota, weight) in enumerate(teams)
        ]
        cards = sum(quota for quota, _ in teams) + spare
        grant = Grant(
            "pool", {"CPU": 3000 * cards + 1000}, {str(card): 1000 for card in range(cards)}
        )
        self.policy = QuotaPolicy(
            grant,
            [m.team for m in self.members],
            GRACE,
            min_run,
            lambda allocation: -allocation.since,
        )
        self.policy.members = dict.fromkeys(self.members)
        self.now, self.leaving, self.queue, self.evictions = 0, {}, {}, 0

    def ask(self, team, cpus, gpus):
        self.members[team].queue.append(
            QueuedRequest((Request({"CPU": 1000 * cpus}, (1000,) * gpus),), self.now)
        )

    def tick(self, dawdle=0):
        self.now += 1
        self.policy.advance(self.now)
        for allocation in [
            allocation for allocation, due in self.leaving.items() if due <= self.now
        ]:
            del self.leaving[allocation]
            self.policy.remove(allocation)
            allocation.member.queue.appendleft(QueuedRequest(self.queue[allocation], self.now))
        before = {member.team: member.team.use.copy() for member in self.members}
        served, recalled = self.policy.decide()
        for request, (allocation,) in served:
            self.queue[allocation] = request.parts
            before[allocation.member.team] += allocation.size
        for allocation in recalled:
            team = allocation.member.team
            assert any(before[team][name] > team.quota[name] for name in allocation.size), (
                "an owner was evicted"
            )
            self.leaving[allocation] = self.now + dawdle
        self.evictions += len(recalled)
        return served, recalled

    def finish_one(self, team):
        if allocation := next(iter(self.members[team].team.allocations), None):
            self.policy.remove(allocation)

    def gpus(self):
        return [member.use["GPU"] // 1000 for member in self.members]


@settings(max_examples=300)
@given(teams, st.integers(0, 2), st.sampled_from([0, 2]), steps)
def test_no_owner_waits_past_grace_nothing_is_overbooked_and_evictions_end(
    teams, spare, min_run, steps
):
    server = Server(teams, spare, min_run)
    for team, shape, dawdle in steps:
        team %= len(teams)
        server.ask(team, *shape) if shape else server.finish_one(team)
        server.tick(dawdle)
        firsts = [member.queue[0] for member in server.members if member.queue]
        assert all(
            server.now - (request.in_quota_since or server.now) < GRACE for request in firsts
        )
        booked = Counter()
        for allocation in (
            allocation for member in server.members for allocation in member.allocations
        ):
            booked.update(allocation.share.gpus)
        assert max(booked.values(), default=0) <= 1000
    for _ in range(200):
        server.tick()
    settled = server.evictions
    for _ in range(20):
        server.tick()
    assert server.evictions == settled


@settings(max_examples=300)
@given(teams, st.lists(st.tuples(st.integers(1, 3), shapes), max_size=12), shapes)
def test_nothing_is_evicted_in_vain(teams, running, shape):
    server = Server(teams, spare=1)
    for team, its_shape in running:
        server.ask(1 + team % (len(teams) - 1), *its_shape)
    for _ in range(30):
        server.tick()
    for member in server.members:
        member.queue.clear()
    server.ask(0, *shape)
    _, victims = server.tick(dawdle=99)
    for spared in victims:
        with server.policy.ledger.supposing(released=[v.share for v in victims if v is not spared]):
            assert server.policy.ledger.find(*server.members[0].queue[0].parts) is None
    server.leaving = dict.fromkeys(victims, 0)
    server.tick()
    assert not victims or server.members[0].allocations


def greedy(server, ticks=30):
    for team in range(len(server.members)):
        for _ in range(20):
            server.ask(team, 1, 1)
        for _ in range(ticks):
            server.tick()
    return server.gpus()


def test_what_is_idle_is_lent_by_weight():
    assert greedy(Server([(1, 1), (1, 3)], spare=8)) == [3, 7]


def test_min_run_shields_from_borrowers_but_never_from_the_owner():
    assert greedy(Server([(1, 1), (1, 1)], spare=4, min_run=1000)) == [5, 1]


def test_a_borrow_limit_holds():
    assert greedy(Server([(1, 1), (1, 1)], spare=8, borrow_limit={"GPU": 2000})) == [3, 3]


def test_of_two_borrowers_the_one_that_borrowed_less_lately_goes_first():
    server = Server([(0, 1), (0, 1)], spare=1)
    server.ask(0, 1, 1)
    for _ in range(5):
        server.tick()
    server.finish_one(0)
    server.ask(0, 1, 1)
    server.ask(1, 1, 1)
    server.tick()
    assert server.gpus() == [0, 1]


def test_borrowed_work_is_recalled_when_its_time_is_up():
    server = Server([(1, 1), (1, 1)], max_borrow_time=5)
    server.ask(0, 1, 1)
    server.ask(0, 1, 1)
    assert [len(server.tick()[1]) for _ in range(7)] == [0, 0, 0, 0, 0, 1, 0]
