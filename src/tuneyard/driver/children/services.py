"""The services, by name: making each once, and bringing back those that can come back."""

import hashlib
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import msgspec

from tuneyard.agent.messages import ProcessExited
from tuneyard.common.errors import ServiceError, TuneError
from tuneyard.common.text import file_name
from tuneyard.core.events import Claimed, Released
from tuneyard.core.lifecycle import Outcome, Purpose
from tuneyard.core.resources import Share
from tuneyard.driver.children.processes import Asker, ChildProcesses, assignment_for, refusal
from tuneyard.driver.orders import BUSY_GRACE
from tuneyard.model.trial import Failure
from tuneyard.trial.messages import (
    Address,
    Answer,
    AsService,
    ForDriver,
    ResourceSpec,
    ServiceReady,
    ServiceRequest,
    TrialWarning,
)
from tuneyard.trial.service_server import SPEC_FILE

Reply = Callable[[Answer], None]

_RECORD_FILE = "service.json"
_MAX_QUICK_DEATHS = 3
_QUICK = 60.0
_SAVING_GRACE = 8.0
"""With the trials' own, it is within the 30 s that batch systems tend to leave after TERM."""
_WAY_OUT = 'Ask for less. Beside "auto" shares, make it in the setup() of a callback.'


class _Record(msgspec.Struct):
    """Stored for a service that saves its state, so that it can come back after a restore."""

    instance: str
    kind: str
    demand: ResourceSpec


class Services:
    def __init__(self, helpers: ChildProcesses, folder: Path, run: str) -> None:
        """`run` tells these instances from those of another run."""
        self._helpers = helpers
        self._folder = folder
        self._run = run
        self._made: Counter[tuple[str, int | None]] = Counter()
        self.known: dict[tuple[str, int | None], Service] = {}

    def ask(self, wanted: ServiceRequest, asker: Asker | None, reply: Reply) -> bool:
        """Say whether the asker now waits in the core as well."""
        owner = asker if wanted.scope == "trial" else None
        try:
            if wanted.scope == "trial" and owner is None:
                raise ServiceError('scope="trial" needs a trial, or one of its workers, to ask.')
            service = self._find(wanted, owner)
        except TuneError as error:
            reply(refusal(error))
            return False
        if service is None:
            reply(Answer())
        return service is not None and service.join(asker, reply)

    def end(self, owner: Asker | None) -> None:
        for key, service in list(self.known.items()):
            if service.owner == owner:
                service.end()
                del self.known[key]

    def _find(self, wanted: ServiceRequest, owner: Asker | None) -> "Service | None":
        key = wanted.name, owner[0] if owner else None
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:8]
        folder = self._folder / f"{file_name(wanted.name)[:60]}_{digest}"
        service = self.known.get(key)
        if service and service.epitaph and wanted.instance == service.record.instance:
            raise ServiceError(service.epitaph)
        if service is None or service.epitaph:
            record = None if service else _read(folder)
            # Whoever names the class brings it anew, since the script may have been mended.
            if wanted.payload:
                self._made[key] += 1
                instance = record.instance if record else f"{self._run}-{digest}-{self._made[key]}"
                record = _create(folder, wanted, instance)
            elif wanted.kind:
                record = None
            service = Service(self._helpers, wanted.name, record, folder, owner) if record else None
        if wanted.instance and not (service and service.record.instance == wanted.instance):
            raise ServiceError(f"The service {wanted.name!r} has ended.")
        if service and wanted.demand:
            _check_clash(wanted, service.record)
        if service:
            self.known[key] = service
        return service


class Service:
    def __init__(
        self, helpers: ChildProcesses, name: str, record: _Record, folder: Path, owner: Asker | None
    ) -> None:
        self.record = record
        self.owner = owner
        self.epitaph = ""
        self.share: Share | None = None
        self.address: Address | None = None
        self._helpers = helpers
        self._name = name
        self._folder = folder
        self._claim: int | None = None
        self._process: int | None = None
        self._saves = self._displaced = False
        self._deaths: list[float] = []
        self._waiting: list[Reply] = []

    def join(self, asker: Asker | None, reply: Reply) -> bool:
        if self.address:
            reply(Answer(self.address))
            return False
        self._waiting.append(reply)
        if self.share is not None:
            return False
        self._claim = self._claim or self._helpers.new_claim(self)
        purpose = Purpose.TRIAL_SERVICE if self.owner else Purpose.SERVICE
        self._helpers.tell(Claimed(self._claim, purpose, (self.record.demand.request,), asker))
        return True

    def placed(self, shares: list[Share]) -> None:
        (self.share,) = shares
        # A new socket each time: another user could take an old name.
        role = AsService(self.record.instance, f"tuneyard-{os.urandom(16).hex()}")
        assignment = assignment_for(role, str(self._folder), self.record.demand, self.share)
        self._process = self._helpers.launch(self, self.owner, self.share, assignment)

    def refused(self, reason: str) -> None:
        self._claim = None
        self._bury(f"The service {self._name!r} can never run: {reason}. {_WAY_OUT}")

    def heard(self, helper: int, message: ForDriver) -> None:
        if isinstance(message, TrialWarning):
            self._tell("remark", message.text)
        elif isinstance(message, ServiceReady) and not self.epitaph:
            self.address, self._saves = message.address, message.saves
            if message.saves:
                _write(self._folder, self.record)
            self._answer(Answer(self.address))

    def gone(self, gone: ProcessExited) -> None:
        was_up, self.address, self._process = self.address is not None, None, None
        failure = gone.failure or Failure("Its process exited.")
        now = time.monotonic()
        self._deaths = [death for death in self._deaths if now - death < _QUICK] + [now]
        if gone.outcome is Outcome.LOST and self.owner:
            self._helpers.lose(self.owner, gone.failure)
        moves = self._displaced or gone.outcome is Outcome.LOST
        if moves and (self._saves or not was_up) and not (self.epitaph or self.owner):
            self._move()
            return
        if (
            self._saves
            and was_up
            and not moves
            and not self.epitaph
            and len(self._deaths) <= _MAX_QUICK_DEATHS
        ):
            assert self.share is not None
            self._tell("died", f"has died, and starts again from its last save. {failure.summary}")
            self.placed([self.share])
            return
        if not was_up:
            self._answer(Answer(failure=failure))
        self._bury(f"The service {self._name!r} has died. {failure.summary}")

    def displace(self) -> None:
        if self._process is not None:
            self._displaced = True
            self._helpers.dismiss(self._process, BUSY_GRACE)

    def end(self) -> None:
        if self._process is None:
            self._bury(f"The service {self._name!r} has ended.")
        elif not self.epitaph:
            self.epitaph = f"The service {self._name!r} has ended."
            self._helpers.dismiss(
                self._process, _SAVING_GRACE if self._saves and self.address else 0
            )

    def _bury(self, epitaph: str) -> None:
        self.epitaph = self.epitaph or epitaph
        self._answer(refusal(ServiceError(self.epitaph)))
        self._release()

    def _move(self) -> None:
        """Give up the share. It starts again, wherever there is room, when someone next calls."""
        self._displaced = False
        self._deaths.pop()
        self._release()
        self._answer(Answer(Address(self.record.instance, "", "")))

    def _release(self) -> None:
        claim, self._claim, self.share = self._claim, None, None
        if claim:
            del self._helpers.claims[claim]
            self._helpers.tell(Released(claim))

    def _tell(self, topic: str, text: str) -> None:
        self._helpers.notices.warn_once(
            f"{self._name} {topic}", f"The service {self._name!r} {text}"
        )

    def _answer(self, answer: Answer) -> None:
        while self._waiting:
            self._waiting.pop(0)(answer)


def _check_clash(wanted: ServiceRequest, record: _Record) -> None:
    assert wanted.demand
    if (wanted.kind, wanted.demand.request) != (record.kind, record.demand.request):
        raise ServiceError(
            f"The service {wanted.name!r} is a {record.kind} with {record.demand.bundles}, not a "
            f"{wanted.kind} with {wanted.demand.bundles}. Ask for the same, or choose another name."
        )


def _create(folder: Path, wanted: ServiceRequest, instance: str) -> _Record:
    assert wanted.kind
    assert wanted.demand
    assert wanted.payload
    try:
        folder.mkdir(parents=True, exist_ok=True)
        shutil.move(wanted.payload, folder / SPEC_FILE)
    except OSError as error:
        raise ServiceError(f"Cannot store the service {wanted.name!r}: {error}.") from error
    return _Record(instance, wanted.kind, wanted.demand)


def _write(folder: Path, record: _Record) -> None:
    draft = folder / f".{_RECORD_FILE}"
    draft.write_bytes(msgspec.json.encode(record))
    draft.replace(folder / _RECORD_FILE)


def _read(folder: Path) -> _Record | None:
    try:
        return msgspec.json.decode((folder / _RECORD_FILE).read_bytes(), type=_Record)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError) as error:
        raise ServiceError(f"Cannot read {folder / _RECORD_FILE}: {error}.") from error
