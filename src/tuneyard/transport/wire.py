"""Python values over a socket, for calls to a service.

A large array is sent straight from its own memory, without passing through a pickle. Shared
memory would save one copy, but takes three times as long, because each of its small pages has to
be allocated, mapped and freed.
"""

import io
import os
import pickle
import socket
import struct
from dataclasses import dataclass, field
from typing import Any

from tuneyard.common import pickling
from tuneyard.common.errors import ServiceError
from tuneyard.system import memory, sockets
from tuneyard.transport import tls

_HEADER = struct.Struct("!QI")
_SIZE = struct.Struct("!Q")
_CONNECT_TIMEOUT = 30.0
_LARGE = 1 << 22
_SEND_BUFFER = 1 << 21
"""Large enough that the sender and the receiver copy at the same time."""


@dataclass
class Pickled:
    """A pickled value, with its large arrays kept apart so that they need not be copied."""

    pickled: bytes | bytearray
    buffers: list[memoryview] = field(default_factory=list)
    """The large arrays. After `pack`, these still point into the original value."""

    def copy(self) -> "Pickled":
        """A copy that later changes to the value cannot affect, so that it can wait to be sent."""
        copies = [memory.allocate(len(buffer)) for buffer in self.buffers]
        for copy, buffer in zip(copies, self.buffers, strict=True):
            copy[:] = buffer
        return Pickled(self.pickled, copies)

    def unpack(self) -> Any:
        return pickle.loads(self.pickled, buffers=self.take_buffers())

    def take_buffers(self) -> list[memoryview]:
        """Give up the arrays, so that a traceback which refers to this object cannot pin them."""
        buffers, self.buffers = self.buffers, []
        return buffers


def pack(value: Any, what: str) -> Pickled:
    file = io.BytesIO()
    buffers: list[memoryview] = []
    with pickling.blaming(value, what, ""):
        pickling.NamingPickler(file, 5, pickling.setting_aside(buffers, _LARGE)).dump(value)
    return Pickled(file.getvalue(), buffers)


def send(connection: socket.socket, message: Pickled) -> None:
    local = connection.family == socket.AF_UNIX
    flags = sockets.NO_SIGPIPE if local else 0  # A TLS socket takes no flags.
    if local and message.buffers:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
    header = _HEADER.pack(len(message.pickled), len(message.buffers))
    connection.sendall(header + message.pickled, flags)
    for buffer in message.take_buffers():
        connection.sendall(_SIZE.pack(len(buffer)), flags)
        connection.sendall(buffer, flags)


def receive(connection: socket.socket) -> Pickled:
    """Raises `ConnectionError` if the peer has closed the connection."""
    size, count = _HEADER.unpack(_read(connection, _HEADER.size))
    message = Pickled(_read(connection, size))
    for _ in range(count):
        (size,) = _SIZE.unpack(_read(connection, _SIZE.size))
        message.buffers.append(memory.allocate(size))
        _fill(connection, message.buffers[-1])
    return message


def secure(connection: socket.socket, server: bool) -> socket.socket:
    """Wrap a TCP connection. It fails unless the peer belongs to this program."""
    with connection:
        connection.settimeout(_CONNECT_TIMEOUT)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sockets.keep_alive(connection)  # Calls have no timeout, but a dead node must be noticed.
        secured = tls.context(tls.own_secret(), server).wrap_socket(connection, server_side=server)
    secured.settimeout(None)
    return secured


def connect_remotely(address: tuple[str, int]) -> socket.socket:
    return secure(socket.create_connection(address, _CONNECT_TIMEOUT), server=False)


def connect(name: str) -> socket.socket:
    """Connect to a listener on this machine, which must belong to the same user."""
    connection = sockets.connect_locally(name)
    if not is_same_user(connection):
        connection.close()
        raise ServiceError("That service is another user's.")
    return connection


def has_ended(connection: socket.socket) -> bool:
    """Whether the peer has closed a connection on which no reply is due."""
    return sockets.is_readable(connection)


def is_same_user(connection: socket.socket) -> bool:
    """Unpickling runs code, so both ends check this before they read from a local socket."""
    return sockets.peer_ids(connection)[1] == os.geteuid()


def _read(connection: socket.socket, size: int) -> bytearray:
    _fill(connection, memoryview(data := bytearray(size)))
    return data


def _fill(connection: socket.socket, rest: memoryview) -> None:
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionResetError("The peer has closed the connection.")
        rest = rest[count:]
