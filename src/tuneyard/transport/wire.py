"""Python values over a socket, for calls to a service.

A large array goes from its own memory straight into the receiver's. Shared memory would spare the
kernel one copy, but takes three times as long, since each of its small pages is allocated, mapped
and freed in turn.
"""

import contextlib
import io
import mmap
import os
import pickle
import select
import socket
import struct
from dataclasses import dataclass, field
from typing import Any

from tuneyard.common import pickling
from tuneyard.common.errors import ServiceError
from tuneyard.transport import tls

_HEADER = struct.Struct("!QI")
_SIZE = struct.Struct("!Q")
_CONNECT_TIMEOUT = 30.0
_LARGE = 1 << 22
_IN_FLIGHT = 1 << 21
"""Enough that the sender and the receiver copy at the same time."""
_CREDENTIALS = struct.Struct("3i")


@dataclass
class Pickled:
    pickled: bytes | bytearray
    buffers: list[memoryview] = field(default_factory=list)
    """Its large arrays. Once packed, they are still the sender's own memory."""

    def copy(self) -> "Pickled":
        """One that can wait to be sent, since no later change to the value reaches it."""
        copies = [_allocate(len(buffer)) for buffer in self.buffers]
        for copy, buffer in zip(copies, self.buffers, strict=True):
            copy[:] = buffer
        return Pickled(self.pickled, copies)

    def unpack(self) -> Any:
        return pickle.loads(self.pickled, buffers=self.take_buffers())

    def take_buffers(self) -> list[memoryview]:
        """So that a spent parcel, which a traceback may hold on to, keeps none of them alive."""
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
    flags = socket.MSG_NOSIGNAL if local else 0  # TLS takes none.
    if local and message.buffers:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _IN_FLIGHT)
    header = _HEADER.pack(len(message.pickled), len(message.buffers))
    connection.sendall(header + message.pickled, flags)
    for buffer in message.take_buffers():
        connection.sendall(_SIZE.pack(len(buffer)), flags)
        connection.sendall(buffer, flags)


def receive(connection: socket.socket) -> Pickled:
    """Raises `ConnectionError` if the peer has gone."""
    size, count = _HEADER.unpack(_read(connection, _HEADER.size))
    message = Pickled(_read(connection, size))
    for _ in range(count):
        (size,) = _SIZE.unpack(_read(connection, _SIZE.size))
        message.buffers.append(_allocate(size))
        _fill(connection, message.buffers[-1])
    return message


def secure(connection: socket.socket, server: bool) -> socket.socket:
    """Wrap a TCP connection. It fails unless the peer belongs to this program."""
    with connection:
        connection.settimeout(_CONNECT_TIMEOUT)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A call may take any time, but a node that has vanished must be noticed.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (
            (socket.TCP_KEEPIDLE, 10),
            (socket.TCP_KEEPINTVL, 5),
            (socket.TCP_KEEPCNT, 4),
        ):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        secured = tls.context(tls.own_secret(), server).wrap_socket(connection, server_side=server)
    secured.settimeout(None)
    return secured


def connect_remotely(address: tuple[str, int]) -> socket.socket:
    return secure(socket.create_connection(address, _CONNECT_TIMEOUT), server=False)


def connect(name: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(f"\0{name}")
        if not is_same_user(connection):
            raise ServiceError("That service is another user's.")
    except BaseException:
        connection.close()
        raise
    return connection


def has_ended(connection: socket.socket) -> bool:
    """For a connection on which no reply is due."""
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))


def is_same_user(connection: socket.socket) -> bool:
    """Pickles run code, so both ends check this before they read one."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


def _allocate(size: int) -> memoryview:
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:  # Which would be taken for a lost connection.
        raise MemoryError(f"There is no room for an array of {size:,} bytes.") from error
    with contextlib.suppress(OSError):  # Not every kernel has huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def _read(connection: socket.socket, size: int) -> bytearray:
    _fill(connection, memoryview(data := bytearray(size)))
    return data


def _fill(connection: socket.socket, rest: memoryview) -> None:
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionResetError("The peer has gone.")
        rest = rest[count:]
