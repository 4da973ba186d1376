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

from tuneyard.common import pickling
from tuneyard.common.errors import ServiceError

_HEADER = struct.Struct("!QI")
_LARGE = 1 << 17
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
        if parcel.buffers:
            socket.send_fds(connection, [header], parcel.buffers, socket.MSG_NOSIGNAL)
            header = b""
        connection.sendall(header + parcel.pickled, socket.MSG_NOSIGNAL)
    finally:
        parcel.close()


def receive(connection: socket.socket) -> Parcel:
    """Raises `ConnectionError` if the peer has gone."""
    header, fds, _, _ = socket.recv_fds(connection, _HEADER.size, _MAX_BUFFERS)
    parcel = Parcel(b"", list(fds))
    try:
        size, _ = _HEADER.unpack(header + _read(connection, _HEADER.size - len(header)))
        parcel.pickled = _read(connection, size)
    except BaseException:
        parcel.close()
        raise
    return parcel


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
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionResetError("The peer has gone.")
        rest = rest[count:]
    return data
