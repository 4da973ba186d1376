"""The pool's policy: quotas, lending what is idle, and taking it back.

Why evictions cannot loop: an owner's claim leaves it within quota, where it is nobody's victim. A
borrower evicts only if it ends up no better off than its victim does, so the victim could not pass
the same test in return. And freed room goes first to whoever evicted for it.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tuneyard.core import gangs
from tuneyard.core.ledger import Ledger
from tuneyard.core.resources import GPU, WHOLE, Grant, Share
from tuneyard.quotas.teams import Member, Piece, Team, Want, size_of

_OVERDUE = 5.0
HALF_LIFE = 24 * 3600.0
"""Of the memory of past borrowing, in seconds."""


class Served(NamedTuple):
    want: Want
    pieces: list[Piece]


class Sharing:
    """`cost` is what evicting a piece would lose. It orders victims, and never makes one."""

    def __init__(
        self,
        server: Grant,
        teams: Iterable[Team],
        grace: float,
        min_run: float,
        cost: Callable[[Piece], float],
    ) -> None:
        self.teams = {team.name: team for team in teams}
        self.members: dict[Member, None] = {}
        self.total = size_of([server])
        self.ledger = Ledger()
        self.ledger.grant(server)
        self.now: float | None = None
        self.numbers = itertools.count(1)
        self._grace, self._min_run, self._cost = grace, min_run, cost
        self._held: Counter[str] = Counter()
        self._leaving: dict[Piece, None] = {}

    def add(self, piece: Piece) -> None:
        self.ledger.book(piece.share)
        self._held.update(piece.size)
        piece.member.pieces[piece] = None
        self._count(piece, +1)

    def remove(self, piece: Piece) -> None:
        self.ledger.release(piece.share)
        self._held.subtract(piece.size)
        del piece.member.pieces[piece]
        self._count(piece, -1)

    def advance(self, now: float) -> None:
        """Call before any change that happens at this time."""
        passed = 0.0 if self.now is None else now - self.now
        self.now = now
        if passed > 0:
            fading = 0.5 ** (passed / HALF_LIFE)
            for team in self.teams.values():
                team.gpu_seconds += team.use[GPU] / WHOLE * passed
                team.recent = team.recent * fading + team.standing(self.total, {}) * passed

    def decide(self) -> tuple[list[Served], list[Piece]]:
        """Grant what can be granted now, and recall for what can be granted soon."""
        served: list[Served] = []
        recalled = self._end_long_loans()
        earmarks: list[tuple[Member, Want, list[Share]]] = []
        line = {member: 0 for member in self.members if member.wants}
        while line:
            member = min(
                line, key=lambda member: self._priority(member, member.wants[line[member]])
            )
            want, team = member.wants[line[member]], member.team
            if team.owns(want.size):
                want.owed_since = self.now if want.owed_since is None else want.owed_since
            else:
                want.owed_since = None
            if not team.may_borrow(want.size):
                del line[member]
                continue
            if (shares := self._find(want)) is not None:
                del member.wants[line[member]]
                served.append(Served(want, self._grant(member, shares)))
            elif (shares := self._make_room(member, want, recalled)) is not None:
                earmarks.append((member, want, shares))
                self._earmark(member, want, shares, +1)
                line[member] += 1
            else:
                recalled += self._even_out(member, want)
                line[member] = len(member.wants)
            if line[member] == len(member.wants):
                del line[member]
        for earmark in earmarks:
            self._earmark(*earmark, -1)
        return served, recalled

    def borrowed(self, team: Team) -> list[Piece]:
        """The pieces that would go first if all owners came back."""
        use, found = team.use.copy(), []
        for piece in sorted(team.pieces, key=self._cheapness):
            if any(use[name] > team.quota[name] for name in piece.size):
                use.subtract(piece.size)
                found.append(piece)
        return found

    def _priority(self, member: Member, want: Want) -> tuple[float, ...]:
        team = member.team
        if team.owns(want.size):
            return (
                0,
                (self.now or 0.0) if want.owed_since is None else want.owed_since,
                self._part(member.use),
            )
        return (
            1,
            not want.has_evicted,
            team.standing(self.total, {}),
            team.recent,
            self._part(member.use),
            want.since,
        )

    def _find(self, want: Want) -> list[Share] | None:
        if isinstance(want.requests, Share):
            return None if self.ledger.lacks(want.requests) else [want.requests]
        if self._short_of(want):
            return None
        if len(want.requests) > 1:
            return gangs.find(self.ledger, want.requests)
        share = self.ledger.find(want.requests[0])
        return None if share is None else [share]

    def _short_of(self, want: Want) -> list[str]:
        return [name for name, n in want.size.items() if self._held[name] + n > self.total[name]]

    def _grant(self, member: Member, shares: list[Share]) -> list[Piece]:
        pieces = [Piece(next(self.numbers), member, share, self.now or 0.0) for share in shares]
        for piece in pieces:
            self.add(piece)
        return pieces

    def _make_room(self, member: Member, want: Want, recalled: list[Piece]) -> list[Share] | None:
        """Where it fits once the recalled have gone. Nothing is recalled unless it then does."""
        # One that is long overdue may never go.
        leaving = [p for p in self._leaving if (p.deadline or 0) + _OVERDUE > (self.now or 0)]
        victims = []
        for piece in leaving:
            self._suppose(piece, -1)
        candidates = self._candidates(member.team, want)
        while (shares := self._find(want)) is None and (victim := next(candidates, None)):
            victims.append(victim)
            self._suppose(victim, -1)
            victim.member.team.use.subtract(victim.size)
        for victim in reversed(victims.copy()):  # Spare those that turn out not to be needed.
            self._suppose(victim, +1)
            victim.member.team.use.update(victim.size)
            if shares is None or (without := self._find(want)) is not None:
                shares = None if shares is None else without
                victims.remove(victim)
            else:
                self._suppose(victim, -1)
        for piece in (*leaving, *victims):
            self._suppose(piece, +1)
        claim = "its quota" if want.owed_since is not None else "its part of what is idle"
        for victim in victims:
            self._recall(
                victim, f"team {member.team.name} ({member.name}) claimed {claim}", self._grace
            )
        recalled += victims
        want.has_evicted |= bool(victims)
        return shares

    def _candidates(self, claimant: Team, want: Want) -> Iterator[Piece]:
        """Borrowers' pieces: always the cheapest of the team that now borrows most."""
        after, is_owner = claimant.standing(self.total, want.size), want.owed_since is not None
        shielded_since = math.inf if is_owner else (self.now or 0.0) - self._min_run
        rivals = [team for team in self.teams.values() if team is not claimant]
        queues: dict[Team, list[Piece]] = {}
        while True:
            # If the amounts are there, it is the cards that do not suit.
            lacking = self._short_of(want) or [GPU]
            rivals = [
                t
                for t in rivals
                if t.borrows(list(want.size)) and (is_owner or t.standing(self.total, {}) > after)
            ]
            if not (guilty := [team for team in rivals if team.borrows(lacking)]):
                return
            team = max(guilty, key=lambda team: team.standing(self.total, {}))
            if team not in queues:
                old = (piece for piece in team.pieces if piece.since <= shielded_since)
                queues[team] = sorted(old, key=self._cheapness, reverse=True)
            for piece in reversed(queues[team]):
                helps = team.borrows([name for name in lacking if name in piece.size])
                if helps and (is_owner or team.standing(self.total, piece.size, -1) >= after):
                    queues[team].remove(piece)
                    yield piece
                    break
            else:
                rivals.remove(team)

    def _even_out(self, member: Member, want: Want) -> list[Piece]:
        """Have a teammate with much more give up one piece, when its work there has ended."""
        mates = [
            other for other in self.members if other.team is member.team and other is not member
        ]
        richest = max(mates, key=lambda other: self._part(other.use), default=None)
        if richest is None or any(piece.recall for piece in richest.pieces):
            return []
        for piece in sorted(richest.pieces, key=self._cheapness):
            fair = self._part(richest.use - piece.size) >= self._part(member.use + want.size)
            if (
                fair or (not member.use and len(richest.pieces) > 1)
            ) and want.size.keys() & piece.size.keys():
                piece.recall = f"{member.name} is due an even part of the team's"
                return [piece]
        return []

    def _end_long_loans(self) -> list[Piece]:
        ended = []
        for team in self.teams.values():
            if (limit := team.max_borrow_time) is not None:
                for piece in self.borrowed(team):
                    if (self.now or 0.0) - piece.since >= limit:
                        self._recall(piece, f"borrowed work may run for {limit:g} s", self._grace)
                        ended.append(piece)
        return ended

    def _recall(self, piece: Piece, reason: str, grace: float) -> None:
        self._count(piece, -1)
        piece.recall, piece.deadline = reason, (self.now or 0.0) + grace
        self._count(piece, +1)

    def _count(self, piece: Piece, sign: int) -> None:
        stays = piece.deadline is None
        place = piece.member.team.pieces if stays else self._leaving
        if sign > 0:
            place[piece] = None
        else:
            del place[piece]
        if stays:
            self._charge(piece.member, piece.size, sign)

    def _charge(self, member: Member, size: Counter[str], sign: int) -> None:
        for name, amount in size.items():
            member.use[name] += sign * amount
            member.team.use[name] += sign * amount

    def _suppose(self, piece: Piece, sign: int) -> None:
        self._book(piece.share, piece.size, sign)

    def _earmark(self, member: Member, want: Want, shares: list[Share], sign: int) -> None:
        self._charge(member, want.size, sign)
        for share in shares:
            self._book(share, size_of([share]), sign)

    def _book(self, share: Share, size: Counter[str], sign: int) -> None:
        (self.ledger.book if sign > 0 else self.ledger.release)(share)
        for name, amount in size.items():
            self._held[name] += sign * amount

    def _cheapness(self, piece: Piece) -> tuple[float, int]:
        return self._cost(piece), -piece.number

    def _part(self, use: Counter[str]) -> float:
        return max(use[name] / amount for name, amount in self.total.items())
