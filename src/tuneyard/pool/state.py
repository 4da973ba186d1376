"""The daemon's books: who holds what, kept on disk so that a restart changes nothing."""

import itertools
import math
import pwd
import time
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

import msgspec

from tuneyard.common.text import printable
from tuneyard.common.user_files import InputError
from tuneyard.core.resources import CPU, GPU, Share, format_amount
from tuneyard.pool.clients import Client, Identity, ProtocolError, check_share
from tuneyard.pool.protocol import TEAM_VARIABLE, Join, Lent, Pieces, Position, Status, TeamStatus
from tuneyard.pool.settings import Settings
from tuneyard.quotas.policy import Sharing
from tuneyard.quotas.teams import Member, Piece, Team, size_of

FORMAT = 1
MAX_EXPERIMENTS_EACH = 128

_CLEAN_UP = 0.5
"""Seconds that a dead client's wardens get to end its trials."""
_SAVE_INTERVAL = 10.0
_MARGIN = 2.0
"""A client is told a deadline this much earlier, to have time to kill its trials itself."""


class _StoredClient(msgspec.Struct):
    identity: Identity
    name: str
    team: str
    pieces: list[tuple[int, Share, float, str, float | None]]


class _Stored(msgspec.Struct):
    format: int
    boot: str
    next_piece: int
    usage: dict[str, tuple[float, float]]
    clients: list[_StoredClient]


class PoolState:
    def __init__(self, settings: Settings) -> None:
        self.clients: dict[Identity, Client] = {}
        self._by_member: dict[Member, Client] = {}
        self._settings = settings
        self._sharing = Sharing(
            settings.server, settings.teams, settings.grace, settings.min_run, self._cost
        )
        self._sharing.advance(time.monotonic())
        self._usage: dict[str, tuple[float, float]] = {}
        # Above those of any earlier daemon, should its state have been lost.
        self._newest = time.time_ns() // 1000
        self._sharing.numbers = itertools.count(self._newest + 1)
        self._save_due = 0.0
        self._load()

    def join(self, uid: int, pid: int, join: Join) -> Client:
        identity = Identity.of(uid, pid, join.key)
        if identity in self.clients:
            return self.clients[identity]
        if sum(other.uid == uid for other in self.clients) >= MAX_EXPERIMENTS_EACH:
            raise ProtocolError(f"a user may have {MAX_EXPERIMENTS_EACH} experiments at once.")
        user = _login(uid)
        return self._enrol(
            identity, f"{user}: {printable(join.name)}", self._team_of(user, join.team)
        )

    def take(self, client: Client, position: Position) -> None:
        self._sharing.advance(time.monotonic())
        for piece in list(client.member.pieces):
            if (held := position.held.get(piece.number)) is None:
                if piece.number <= position.seen:
                    client.returned[piece] = None
            elif held.share != piece.share and piece not in client.returned:
                check_share(held.share, piece.share)
                self._sharing.remove(piece)
                self._sharing.add(replace(piece, share=held.share))
                self._save_due = 0
        client.costs = {n: held.cost for n, held in position.held.items()}
        # An older position would still list the needs that have since been met.
        if position.seen >= client.newest:
            client.want(position.needs, self._settings.server)

    def settle(self, connected: Container[Client]) -> None:
        now = time.monotonic()
        self._sharing.advance(now)
        for client in list(self.clients.values()):
            self._look_after(client, client in connected, now)
        served, recalled = self._sharing.decide()
        for piece in (piece for each in served for piece in each.pieces):
            self._newest = self._by_member[piece.member].newest = piece.number
        if served or recalled or now >= self._save_due:
            self.save()

    def pieces(self) -> dict[Client, Pieces]:
        sharing, margin = self._sharing, min(_MARGIN, self._settings.grace / 4)
        borrowed = {piece for team in sharing.teams.values() for piece in sharing.borrowed(team)}
        return {
            client: Pieces(
                {
                    piece.number: Lent(
                        piece.share,
                        piece in borrowed,
                        piece.recall,
                        piece.deadline and piece.deadline - margin,
                    )
                    for piece in client.member.pieces
                    if piece not in client.returned
                },
                _why_hopeless(client.member),
            )
            for client in self.clients.values()
        }

    def status(self) -> Status:
        now, teams, troubles = time.monotonic(), [], []
        for team in self._sharing.teams.values():
            members = [member for member in self._sharing.members if member.team is team]
            waits = [now - want.since for member in members for want in member.wants]
            use = size_of([piece.share for member in members for piece in member.pieces])
            hours = team.gpu_seconds / 3600
            teams.append(
                TeamStatus(
                    team.name, dict(team.quota), use, len(waits), max(waits, default=0), hours
                )
            )
        for client in self.clients.values():
            who = f"{client.member.name} (pid {client.identity.pid})"
            if client.immune and client.identity.is_alive():
                troubles.append(f"{who} ignores a recall, and the daemon has no right to end it.")
            for piece in client.returned:
                if pids := self._squatters(client, piece):
                    troubles.append(
                        f"{who} has left processes {pids} on GPU {', '.join(piece.share.gpus)}."
                    )
        return Status(dict(self._sharing.total), teams, troubles)

    def save(self) -> None:
        self._save_due = time.monotonic() + _SAVE_INTERVAL
        self._usage |= {t.name: (t.recent, t.gpu_seconds) for t in self._sharing.teams.values()}
        clients = [
            _StoredClient(
                client.identity,
                member.name,
                member.team.name,
                [(p.number, p.share, p.since, p.recall, p.deadline) for p in member.pieces],
            )
            for member, client in self._by_member.items()
        ]
        draft = self._settings.state.with_suffix(".new")
        draft.write_bytes(
            msgspec.json.encode(_Stored(FORMAT, _boot(), self._newest + 1, self._usage, clients))
        )
        draft.replace(self._settings.state)

    def _look_after(self, client: Client, connected: bool, now: float) -> None:
        member = client.member
        if not connected:
            member.wants.clear()
            if client.died_at is None and not client.identity.is_alive():
                client.died_at = now
        held = [piece for piece in member.pieces if piece not in client.returned]
        if client.died_at is not None:
            if (
                now >= client.died_at + _CLEAN_UP * (not client.doomed)
                and not client.has_doomed_left()
            ):
                client.returned = dict.fromkeys(member.pieces)
        elif not client.doomed and any(now >= (piece.deadline or math.inf) for piece in held):
            client.end()
        for piece in [piece for piece in client.returned if not self._squatters(client, piece)]:
            del client.returned[piece]
            self._sharing.remove(piece)
            self._save_due = 0
        if not (connected or member.pieces):
            del (
                self.clients[client.identity],
                self._by_member[member],
                self._sharing.members[member],
            )

    def _squatters(self, client: Client, piece: Piece) -> list[int]:
        """Where its user still holds a part of the card, a process there may be in its rights."""
        same_user = (c for c in self.clients.values() if c.identity.uid == client.identity.uid)
        kept = {
            card
            for c in same_user
            for p in c.member.pieces
            if p not in c.returned
            for card in p.share.gpus
        }
        uuids = (self._settings.uuids[card] for card in piece.share.gpus if card not in kept)
        return [pid for uuid in uuids if uuid for pid in client.squatters(uuid)]

    def _cost(self, piece: Piece) -> float:
        return self._by_member[piece.member].costs.get(piece.number, 0.0)

    def _team_of(self, user: str, wanted: str | None) -> Team:
        own = [name for name, users in self._settings.users.items() if user in users]
        if not own:
            raise ProtocolError(f"{user} is in no team. Ask its administrator to add you to one.")
        if wanted not in own and (wanted or len(own) > 1):
            raise ProtocolError(
                f"{user} is in {', '.join(own)}. Set {TEAM_VARIABLE} to one of those."
            )
        return self._sharing.teams[wanted or own[0]]

    def _enrol(self, identity: Identity, name: str, team: Team) -> Client:
        client = self.clients[identity] = Client(identity, Member(name, team))
        self._by_member[client.member], self._sharing.members[client.member] = client, None
        return client

    def _load(self) -> None:
        path, teams = self._settings.state, self._sharing.teams
        try:
            stored = msgspec.json.decode(path.read_bytes(), type=_Stored)
        except FileNotFoundError:
            return
        except msgspec.DecodeError as error:
            raise InputError(
                f"{path} is damaged ({error}). Move it away, once no work is running."
            ) from None
        if stored.format > FORMAT:
            raise InputError(f"{path} has format {stored.format}. Upgrade tuneyard to use it.")
        self._usage, self._newest = stored.usage, max(self._newest, stored.next_piece - 1)
        self._sharing.numbers = itertools.count(self._newest + 1)
        for name in stored.usage.keys() & teams.keys():
            teams[name].recent, teams[name].gpu_seconds = stored.usage[name]
        due = time.monotonic() + self._settings.grace
        for entry in stored.clients if stored.boot == _boot() else ():
            # A team that has left the pool file has only borrowed what it still holds.
            team = teams.setdefault(entry.team, Team(entry.team, {CPU: 0, GPU: 0}))
            client = self._enrol(entry.identity, entry.name, team)
            for number, share, since, recall, deadline in entry.pieces:
                client.newest = max(client.newest, number)
                if share.gpus.keys() <= self._settings.uuids.keys():
                    # It may not have heard of a recall, so its time starts again.
                    self._sharing.add(
                        Piece(number, client.member, share, since, recall, deadline and due)
                    )


def _why_hopeless(member: Member) -> str:
    team = member.team
    for name, limit in team.borrow_limit.items() if member.wants else ():
        if (needed := member.wants[0].size[name]) > (most := team.quota[name] + limit):
            allowed = f"team {team.name} may have {format_amount(name, most)}"
            return f"it needs {format_amount(name, needed)}, and {allowed}"
    return ""


def _login(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()
