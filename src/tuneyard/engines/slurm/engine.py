"""Each job that we may have is a node, which is withheld until the job's agent says hello."""

import hashlib
import os
import socket
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tuneyard.agent import logs
from tuneyard.agent.messages import AgentWarning, ToAgent
from tuneyard.common.errors import TuneError
from tuneyard.core.events import Idle, Recall, Withheld
from tuneyard.core.lifecycle import Outcome
from tuneyard.core.reasons import Verbatim
from tuneyard.core.resources import CPU, MEMORY, WHOLE, Grant, Share
from tuneyard.engines.base import Capacity, CapacityDemand, Engine, FromEngine
from tuneyard.engines.remote_agents import RemoteAgents
from tuneyard.engines.slurm import commands
from tuneyard.engines.slurm.jobs import ENDED, Job, Queue
from tuneyard.engines.slurm.settings import Slurm
from tuneyard.trial.program import Program

_TICK = 0.05
_IDLE = 2.0
_SLOW = 15.0
"""Seconds that a normal job may pend before its work is offered to scavenger jobs as well."""
_WORTH_TELLING = 30.0
_RETRY = 5.0
_MAX_FALSE_STARTS = 3


@dataclass(eq=False)
class _Slot:
    grant: Grant
    job: Job | None = None
    up_since: float | None = None
    unwanted_since: float | None = None
    leaving: str = ""
    dismissed: bool = False
    retired: str = ""
    resting_until: float = 0.0
    told: Withheld | None = None


class SlurmEngine(Engine):
    elastic = is_remote = True

    def __init__(self, settings: Slurm, preload: bool, wait_for_memory: bool) -> None:
        self._settings, self._options = settings, (preload, wait_for_memory)
        amounts = {CPU: settings.cpus * WHOLE} | (
            {MEMORY: settings.bytes} if settings.bytes else {}
        )
        cards = {str(card): WHOLE for card in range(settings.gpus)}
        # Safe ones first, since the ledger takes the first node that fits.
        grants = [Grant(f"job {n + 1}", amounts, cards) for n in range(settings.max_jobs)]
        grants += (
            Grant(f"scavenger job {n + 1}", amounts, cards, revocable=True)
            for n in range(settings.max_scavenger_jobs)
        )
        self._slots = {grant.node: _Slot(grant) for grant in grants}
        self._open = False
        self._false_starts = 0
        self._news: list[FromEngine] = []

    def grants(self) -> list[Grant]:
        return [slot.grant for slot in self._slots.values()]

    def start(self, program: Program) -> None:
        experiment = Path(program.payload).parent
        self._folder = experiment / "slurm"
        if "\\" in str(experiment):
            raise TuneError(f"Slurm cannot write logs to {experiment}, which has a backslash.")
        self._folder.mkdir(exist_ok=True)
        for stale in self._folder.glob(".boot-*"):
            stale.unlink()
        self._name = f"tuneyard-{hashlib.sha256(bytes(experiment.resolve())).hexdigest()[:10]}"
        host = self._settings.driver_host or socket.gethostname()
        self._fleet = RemoteAgents(
            host, program, *self._options, bind=self._settings.driver_host or ""
        )
        self._queue, self._open = Queue(self._name), True

    def send(self, message: ToAgent) -> None:
        if self._open:
            self._fleet.send(message)

    def poll(self, timeout: float) -> list[FromEngine]:
        heard = self._fleet.poll(min(timeout, _TICK))
        self._queue.follow()
        for slot in self._slots.values():
            if slot.job:
                self._follow(slot, slot.job)
        news, self._news = self._news, []
        # A recall comes first, so that the exits which it has caused are not taken for failures.
        return [*self._changes(), *heard, *news]

    def balance(self, demand: CapacityDemand) -> list[Capacity]:
        now, changes = time.monotonic(), []
        wanted = {share.node for need in demand.needs for share in need.shares}
        spare = {share.node: share for share in demand.spare}
        for node, slot in self._slots.items():
            if slot.job is None:
                if node in wanted and now >= slot.resting_until and not slot.retired:
                    self._submit(slot)
                continue
            if slot.up_since:
                unwanted = spare[node].covers(
                    replace(slot.grant, amounts={CPU: slot.grant.amounts[CPU]})
                )
            else:
                unwanted = node not in wanted and not (self._is_slow(slot) and wanted)
            slot.unwanted_since = (slot.unwanted_since or now) if unwanted else None
            if slot.unwanted_since and now - slot.unwanted_since > _IDLE:
                remote = self._fleet.remotes.get(node)
                if not slot.up_since:
                    self._queue.cancel(slot.job)
                elif remote and remote.attempts:
                    changes.append(Capacity(Idle(node)))
                else:
                    slot.leaving = slot.leaving or "it is idle"
        return [*changes, *self._changes()]

    def close(self) -> None:
        if self._open:
            self._open = False
            try:
                self._fleet.close()
            finally:
                self._queue.close()
                for boot in self._folder.glob(".boot-*"):
                    boot.unlink()

    def _submit(self, slot: _Slot) -> None:
        boot = self._fleet.enlist(slot.grant.node, self._settings.gpus)
        path = self._boot_file(slot)
        path.unlink(missing_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(msgspec.json.encode(replace(boot, sentinel=commands.SENTINEL)))
        options = commands.options(
            self._settings, slot.grant.revocable, self._name, str(self._folder)
        )
        slot.job = self._queue.submit(options, commands.batch_script(self._settings, str(path)))

    def _follow(self, slot: _Slot, job: Job) -> None:
        node, now, limit = slot.grant.node, time.monotonic(), self._settings.seconds
        remote = self._fleet.remotes.get(node)
        if job.state in ENDED or job.state == "UNSENT":
            self._ended(slot, job)
        elif job.hopeless:
            self._queue.cancel(job)
            kind = "scavenger" if slot.grant.revocable else "normal"
            reason = f"A {kind} job would pend for ever. Slurm's reason is {job.hopeless}."
            for other in self._slots.values():
                if other.grant.revocable == slot.grant.revocable:
                    self._retire(other, reason)
        elif remote is None:
            if not slot.leaving:
                slot.leaving = f"job {job.id} has lost its agent"
                self._queue.cancel(job)
        elif remote.cards is None:
            if job.state == "PENDING" and job.reason and now - job.submitted > _WORTH_TELLING:
                self._news.append(
                    AgentWarning(f"A job is pending. Slurm's reason is {job.reason}.")
                )
        else:
            if slot.up_since is None:
                slot.up_since, slot.unwanted_since, self._false_starts = now, None, 0
                self._boot_file(slot).unlink(missing_ok=True)
            if remote.warning:
                slot.leaving = slot.leaving or f"Slurm is ending job {job.id}"
            elif limit and self._time_left(slot) <= 0:
                slot.leaving = slot.leaving or f"job {job.id} nears its time limit"
            elif self._is_too_late(slot) and not remote.attempts:
                slot.leaving = "too little time is left"
            # Only once the core has heard, or it could start something there in between.
            if (
                slot.leaving
                and not (remote.attempts or slot.dismissed)
                and slot.told
                and slot.told.recall
            ):
                slot.dismissed = True
                self._fleet.dismiss(node)
                self._queue.look_soon()

    def _ended(self, slot: _Slot, job: Job) -> None:
        node, started = slot.grant.node, slot.up_since is not None
        # A trial that takes its whole job down would otherwise do so for ever.
        outcome = Outcome.DIED if job.state in ("FAILED", "OUT_OF_MEMORY") else Outcome.LOST
        self._fleet.lose(node, f"Job {job.id} has ended as {job.state}.", outcome)
        self._boot_file(slot).unlink(missing_ok=True)
        self._slots[node] = slot = _Slot(slot.grant, retired=slot.retired, told=slot.told)
        if job.state == "UNSENT":
            slot.resting_until = time.monotonic() + _RETRY
        elif job.state == "CANCELLED" and not job.cancelled_by_us:
            self._retire(slot, f"Job {job.id} was cancelled, and is not replaced.")
        elif not (started or job.cancelled_by_us or job.state == "PREEMPTED"):
            self._false_starts += 1
            if self._false_starts >= _MAX_FALSE_STARTS:
                log = self._folder / f"{job.id}.log"
                output = (
                    logs.tail(str(log), 2000).decode(errors="replace")
                    or "(nothing; is that folder shared?)"
                )
                raise TuneError(
                    f"The agent does not start. Job {job.id} was {job.state}. {log} ends:\n{output}"
                )

    def _retire(self, slot: _Slot, reason: str) -> None:
        slot.retired = reason
        if all(other.retired for other in self._slots.values()):
            raise TuneError(f"{reason} No other job can run. Go on later with Tuner.restore().")
        self._news.append(AgentWarning(reason))

    def _changes(self) -> list[Capacity]:
        changes = []
        for node, slot in self._slots.items():
            if slot.leaving:
                now = Withheld(slot.grant, Recall(Verbatim(slot.leaving), whole_node=True))
            elif slot.retired and not slot.up_since:
                now = Withheld(
                    slot.grant, Recall(Verbatim(slot.retired), whole_node=True, overdue=True)
                )
            elif slot.up_since and not self._is_too_late(slot):
                now = Withheld(Share(node))
            else:
                now = Withheld(slot.grant, late=bool(slot.up_since) or self._is_slow(slot))
            if now != slot.told:
                slot.told = now
                changes.append(Capacity(now))
        return changes

    def _is_slow(self, slot: _Slot) -> bool:
        can_overflow = self._settings.max_scavenger_jobs and not slot.grant.revocable
        return bool(can_overflow and slot.job and time.monotonic() - slot.job.submitted > _SLOW)

    def _time_left(self, slot: _Slot) -> float:
        limit = self._settings.seconds or 0.0
        return (slot.up_since or 0) + limit - commands.warning_time(limit) - time.monotonic()

    def _is_too_late(self, slot: _Slot) -> bool:
        """Whether a new trial would not get to a checkpoint, though in a new job it would."""
        limit, stretch = self._settings.seconds, max(self._fleet.stretches, default=0.0)
        return bool(
            limit and self._time_left(slot) < stretch < 0.9 * (limit - commands.warning_time(limit))
        )

    def _boot_file(self, slot: _Slot) -> Path:
        return self._folder / f".boot-{slot.grant.node.replace(' ', '-')}"
