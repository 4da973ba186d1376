"""What a client and the daemon say to each other: one JSON object on each line.

Each side sends its whole position, so either can take up again after the other's restart.
"""

import socket
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from tuneyard.common.errors import TuneError
from tuneyard.core.resources import Grant, Need, Share

SOCKET_VARIABLE = "TUNEYARD_POOL"
TEAM_VARIABLE = "TUNEYARD_TEAM"
MAX_LINE = 1 << 18
MAX_NEEDS = 64

_Name = Annotated[str, Meta(max_length=100)]


class _Message(Struct, frozen=True, tag=True):
    pass


class Join(_Message, frozen=True):
    key: _Name
    """Tells apart the experiments of one process."""
    name: _Name
    team: _Name | None


class Held(Struct, frozen=True):
    share: Share
    cost: float


class Position(_Message, frozen=True):
    seen: int
    """The highest piece that it has heard of. One up to there that it leaves out is given back."""
    held: dict[int, Held]
    needs: Annotated[list[Need], Meta(max_length=MAX_NEEDS)]


class AskStatus(_Message, frozen=True):
    pass


class Welcome(_Message, frozen=True):
    server: Grant
    uuids: dict[str, str | None]


class Lent(Struct, frozen=True):
    share: Share
    borrowed: bool
    recall: str
    deadline: float | None
    """By the server's monotonic clock."""


class Pieces(_Message, frozen=True):
    pieces: dict[int, Lent]
    hopeless: str = ""


class Refusal(_Message, frozen=True):
    reason: str


class TeamStatus(Struct, frozen=True):
    name: str
    quota: dict[str, int]
    use: dict[str, int]
    waiting: int
    longest_wait: float
    gpu_hours: float


class Status(_Message, frozen=True):
    total: dict[str, int]
    teams: list[TeamStatus]
    troubles: list[str]


ToDaemon = Join | Position | AskStatus
ToClient = Welcome | Pieces | Refusal | Status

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
        connection.sendall(encode(first), socket.MSG_NOSIGNAL)
        while not line.endswith(b"\n"):
            ahead = connection.recv(MAX_LINE, socket.MSG_PEEK)
            if not ahead:
                raise ConnectionResetError("it hung up")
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
