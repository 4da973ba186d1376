"""Socket features that differ between systems."""

import select
import socket
import struct
from array import array
from collections.abc import Sequence

_CREDENTIALS = struct.Struct("3i")
"""The peer's process, user and group ids."""
_MAX_FDS_SIZE = 80
"""Bytes of ancillary data: a header and 16 descriptors."""


def _flags(*names: str) -> int:
    """A plain int, since `|` on the enum takes longer than the system call that it is for."""
    return sum(int(getattr(socket, name, 0)) for name in names)


NO_SIGPIPE = _flags("MSG_NOSIGNAL")
"""A flag for sending. The user's program may have made SIGPIPE fatal again."""
_BLOCKING = _flags("MSG_CMSG_CLOEXEC")
_NONBLOCKING = _flags("MSG_CMSG_CLOEXEC", "MSG_DONTWAIT")


def send(connection: socket.socket, data: memoryview, fds: Sequence[int]) -> int:
    """Send file descriptors along with data, and return how many bytes were sent."""
    extra = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds))] if fds else []
    return connection.sendmsg([data], extra, NO_SIGPIPE)


def receive(connection: socket.socket, size: int, wait: bool) -> tuple[bytes, list[int]]:
    """Receive data and any file descriptors. Without `wait`, this may raise `BlockingIOError`."""
    data, extra, _, _ = connection.recvmsg(size, _MAX_FDS_SIZE, _BLOCKING if wait else _NONBLOCKING)
    fds: list[int] = []
    for _, _, rights in extra:
        fds += memoryview(rights).cast("i")
    return data, fds


def discard_received(connection: socket.socket) -> None:
    """Throw away what has arrived, so that no other holder of this socket reads it."""
    try:
        while receive(connection, 1 << 16, wait=False)[0]:
            pass
    except (BlockingIOError, ConnectionError):
        return


def is_readable(connection: socket.socket, timeout: float = 0) -> bool:
    """Whether data has arrived or the peer has closed. Unlike `select`, it takes any descriptor."""
    return _poll(connection.fileno(), select.POLLIN, timeout)


def is_closed_by_peer(fd: int) -> bool:
    return _poll(fd, select.POLLHUP, 0)


def listen_locally(name: str) -> socket.socket:
    """Listen on an abstract Unix socket, which needs no file and vanishes with its process."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0{name}")
    listener.listen(socket.SOMAXCONN)
    return listener


def connect_locally(name: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(f"\0{name}")
    except BaseException:
        connection.close()
        raise
    return connection


def peer_ids(connection: socket.socket) -> tuple[int, int]:
    """The process and user at the other end of a Unix socket, as the kernel vouches for them."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(credentials)
    return pid, user


def keep_alive(connection: socket.socket) -> None:
    """Have a TCP connection fail within 30 s of its peer's machine vanishing."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 10)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 4)


def _poll(fd: int, events: int, timeout: float) -> bool:
    poll = select.poll()
    poll.register(fd, events)
    return bool(poll.poll(timeout * 1000))
