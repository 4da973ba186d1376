"""The messages between a client and the daemon: one JSON object on each line, never a pickle.

Each side always sends its whole state and not a change to it, so either can carry on after the
other restarts. Clients and daemons of different releases talk to each other, so the names on the
wire (`tag=` and `name=`) must not change.
"""

import socket
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from tuneyard.common.errors import TuneError
from tuneyard.core.resources import Grant, Need, Share
from tuneyard.system import sockets

SOCKET_VARIABLE = "TUNEYARD_POOL"
TEAM_VARIABLE = "TUNEYARD_TEAM"
MAX_LINE = 1 << 18
MAX_NEEDS = 64

_Name = Annotated[str, Meta(max_length=100)]


class _Message(Struct, frozen=True, tag=True):
    """A message, whose "type" field is its tag: by default the name of its class."""


class Join(_Message, frozen=True):
    """An experiment's first message on each connection."""

    key: _Name
    """Tells apart the experiments of one process."""
    name: _Name
    team: _Name | None


class HeldAllocation(Struct, frozen=True):
    """An allocation that a client still holds. It may have given back part of the share."""

    share: Share
    cost: float
    """Grows with the work that evicting it would lose."""


class ClientState(_Message, frozen=True, tag="Position"):
    """All that a client holds and waits for. It is sent whenever any of that changes."""

    newest_seen: int = field(name="seen")
    """The highest allocation number it has received. Any up to that not in `held` is given back."""
    held: dict[int, HeldAllocation]
    needs: Annotated[list[Need], Meta(max_length=MAX_NEEDS)]


class AskStatus(_Message, frozen=True):
    """The only message of `tuneyard pool status`."""


class Welcome(_Message, frozen=True):
    """The answer to `Join`: all that the server has, and the UUID of each GPU."""

    server: Grant
    uuids: dict[str, str | None]


class AllocationTerms(Struct, frozen=True):
    """An allocation as the daemon sees it: whether it is borrowed, and whether it is recalled."""

    share: Share
    borrowed: bool
    recall: str
    """Why it was recalled, for the user to read. Empty if it was not."""
    deadline: float | None
    """When it must be back, on the server's monotonic clock."""


class AllocationUpdate(_Message, frozen=True, tag="Pieces"):
    """All of a client's allocations, by number. It is sent whenever any of them changes."""

    allocations: dict[int, AllocationTerms] = field(name="pieces")
    never_fits: str = field(default="", name="hopeless")
    """Set if the client's next request is more than its team may ever have. It says why."""


class Refusal(_Message, frozen=True):
    """The daemon's last message to a client that it will not serve."""

    reason: str


class TeamStatus(Struct, frozen=True):
    """One team's row in `tuneyard pool status`. Amounts are in thousandths."""

    name: str
    quota: dict[str, int]
    use: dict[str, int]
    waiting: int
    longest_wait: float
    gpu_hours: float


class Status(_Message, frozen=True):
    """The answer to `AskStatus`. `tuneyard pool status --json` prints it as it is."""

    total: dict[str, int]
    teams: list[TeamStatus]
    troubles: list[str]


ToDaemon = Join | ClientState | AskStatus
ToClient = Welcome | AllocationUpdate | Refusal | Status

to_daemon: "msgspec.json.Decoder[ToDaemon]" = msgspec.json.Decoder(ToDaemon)
to_client: "msgspec.json.Decoder[ToClient]" = msgspec.json.Decoder(ToClient)


def encode(message: Any) -> bytes:
    return msgspec.json.encode(message) + b"\n"


def call(path: str, first: ToDaemon) -> tuple[socket.socket, ToClient]:
    """Connect, and get the answer to the first message. Raises OSError if no daemon answers."""
    connection, line = socket.socket(socket.AF_UNIX), b""
    try:
        connection.settimeout(5)
        connection.connect(path)
        connection.sendall(encode(first), sockets.NO_SIGPIPE)
        while not line.endswith(b"\n"):
            ahead = connection.recv(MAX_LINE, socket.MSG_PEEK)
            if not ahead:
                raise ConnectionResetError("it closed the connection")
            line += connection.recv(ahead.find(b"\n") + 1 or len(ahead))
        if isinstance(answer := to_client.decode(line), Refusal):
            raise TuneError(f"The pool at {path} refuses: {answer.reason}")
    except BaseException:
        connection.close()
        raise
    return connection, answer


def unreachable(path: str, error: OSError) -> TuneError:
    return TuneError(
        f"No pool answers at {path}: {error.strerror or error}. Check {SOCKET_VARIABLE}, and that "
        "`tuneyard pool serve` is running."
    )
