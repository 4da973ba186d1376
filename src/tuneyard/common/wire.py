"""Python values over a socket, for calls to a service.

On one machine, a large array is copied once, into shared memory that the receiver maps.
"""

import io
import mmap
import os
import pickle
import select
import socket
import struct
from dataclasses import dataclass, field
from typing import Any

from tuneyard.common import pickling, tls
from tuneyard.common.errors import ServiceError

_HEADER = struct.Struct("!QI")
_SIZE = struct.Struct("!Q")
_PATIENCE = 30.0
_LARGE = 1 << 22
"""From here on, in bytes. A mapped array holds a descriptor for as long as it lives."""
_MAX_BUFFERS = 250
"""The kernel passes at most 253 descriptors with one message."""
_CREDENTIALS = struct.Struct("3i")


@dataclass
class Parcel:
    """A value as it was when it was packed."""

    pickled: bytes | bytearray
    buffers: list[int] = field(default_factory=list)
    """Descriptors of memory files, which `send` and `unpack` close."""

    def unpack(self) -> Any:
        try:
            views = [mmap.mmap(fd, 0) for fd in self.buffers]
        finally:
            self.close()
        return pickle.loads(self.pickled, buffers=views)

    def close(self) -> None:
        while self.buffers:
            os.close(self.buffers.pop())


def pack(value: Any, what: str) -> Parcel:
    parcel = Parcel(b"")

    def keep_inline(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _LARGE or len(parcel.buffers) == _MAX_BUFFERS:
            return True
        parcel.buffers.append(os.memfd_create("tuneyard"))
        with open(parcel.buffers[-1], "wb", closefd=False) as file:
            file.write(buffer.raw())
        return False

    file = io.BytesIO()
    try:
        with pickling.blaming(value, what, ""):
            pickling.NamingPickler(file, 5, keep_inline).dump(value)
    except BaseException:
        parcel.close()
        raise
    parcel.pickled = file.getvalue()
    return parcel


def send(connection: socket.socket, parcel: Parcel) -> None:
    header = _HEADER.pack(len(parcel.pickled), len(parcel.buffers))
    try:
        if connection.family != socket.AF_UNIX:
            connection.sendall(header + parcel.pickled)
            for fd in parcel.buffers:
                with mmap.mmap(fd, 0) as view:
                    connection.sendall(_SIZE.pack(len(view)))
                    connection.sendall(view)
            return
        if parcel.buffers:
            socket.send_fds(connection, [header], parcel.buffers, socket.MSG_NOSIGNAL)
            header = b""
        connection.sendall(header + parcel.pickled, socket.MSG_NOSIGNAL)
    finally:
        parcel.close()


def receive(connection: socket.socket) -> Parcel:
    """Raises `ConnectionError` if the peer has gone."""
    header, parcel = b"", Parcel(b"")
    if connection.family == socket.AF_UNIX:
        header, fds, _, _ = socket.recv_fds(connection, _HEADER.size, _MAX_BUFFERS)
        parcel.buffers += fds
    try:
        size, count = _HEADER.unpack(header + _read(connection, _HEADER.size - len(header)))
        parcel.pickled = _read(connection, size)
        while len(parcel.buffers) < count:
            (size,) = _SIZE.unpack(_read(connection, _SIZE.size))
            parcel.buffers.append(os.memfd_create("tuneyard"))
            os.ftruncate(parcel.buffers[-1], size)
            _fill(connection, mmap.mmap(parcel.buffers[-1], 0))
    except BaseException:
        parcel.close()
        raise
    return parcel


def secure(connection: socket.socket, server: bool) -> socket.socket:
    """Wrap a TCP connection. It fails unless the peer belongs to this program."""
    with connection:
        connection.settimeout(_PATIENCE)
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
    return secure(socket.create_connection(address, _PATIENCE), server=False)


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


def _read(connection: socket.socket, size: int) -> bytearray:
    _fill(connection, data := bytearray(size))
    return data


def _fill(connection: socket.socket, target: bytearray | mmap.mmap) -> None:
    rest = memoryview(target)
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionResetError("The peer has gone.")
        rest = rest[count:]
