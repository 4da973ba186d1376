"""Typed messages, and file descriptors, over a Unix socket."""

import os
import socket
import struct
from array import array
from collections import deque
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from msgspec import msgpack

from tuneyard.common import big_ints

T = TypeVar("T")

_LENGTH = struct.Struct("!I")
_CHUNK = 1 << 16
_ROOM_FOR_FDS = socket.CMSG_SPACE(4 * 16)
# Joined here, since an enum's `|` takes longer than the call that it is for.
_WAITING = int(socket.MSG_CMSG_CLOEXEC)
_NOT_WAITING = int(socket.MSG_CMSG_CLOEXEC | socket.MSG_DONTWAIT)


class Channel(Generic[T]):
    """Works on a blocking socket, or on one that is not, with `flush` to finish the sending.

    A peer that has gone shows as `ended`, never as an exception.
    """

    def __init__(self, connection: socket.socket, decoder: "msgpack.Decoder[T]") -> None:
        self.socket = connection
        self.ended = False
        self.fds: deque[int] = deque()
        """Received descriptors, in the order of the messages that they came with."""
        self._decode = decoder.decode
        self._incoming = bytearray()
        self._outgoing: deque[tuple[memoryview, Sequence[int]]] = deque()

    def send(self, *messages: Any, fds: Sequence[int] = ()) -> None:
        """The descriptors become the channel's to close."""
        bodies = map(big_ints.encode, messages)
        data = b"".join([_LENGTH.pack(len(body)) + body for body in bodies])
        self._outgoing.append((memoryview(data), fds))
        self.flush()

    @property
    def backlog(self) -> bool:
        return bool(self._outgoing)

    def flush(self) -> None:
        while self._outgoing:
            data, fds = self._outgoing[0]
            try:
                sent = self._transmit(data, fds)
            except BlockingIOError:
                return
            except ConnectionError:
                sent = len(data)
            for fd in fds:
                os.close(fd)
            if sent < len(data):
                self._outgoing[0] = (data[sent:], ())
            else:
                self._outgoing.popleft()

    def receive(self, wait: bool = False) -> list[T]:
        """Every message that has arrived. With `wait`, at least one, unless the peer has gone."""
        messages: list[T] = []
        while not self.ended:
            blocking = wait and not messages
            size = self._read(_WAITING if blocking else _NOT_WAITING)
            messages += self._parse()
            if size < _CHUNK and (messages or not wait):
                break
        return messages

    def close(self) -> None:
        self.ended = True
        self.socket.close()
        for fd in [*self.fds, *(fd for _, fds in self._outgoing for fd in fds)]:
            os.close(fd)
        self.fds.clear()
        self._outgoing.clear()

    def _transmit(self, data: memoryview, fds: Sequence[int]) -> int:
        extra = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds))] if fds else []
        # The user's program may have given SIGPIPE its default back, which is death.
        return self.socket.sendmsg([data], extra, socket.MSG_NOSIGNAL)

    def _read(self, flags: int) -> int:
        try:
            data, extra, _, _ = self.socket.recvmsg(_CHUNK, _ROOM_FOR_FDS, flags)
        except BlockingIOError:
            return 0
        except ConnectionError:
            data, extra = b"", []
        for _, _, rights in extra:
            self.fds.extend(memoryview(rights).cast("i"))
        self.ended = not data
        self._incoming += data
        return len(data)

    def _parse(self) -> list[T]:
        messages = []
        start, buffer = 0, self._incoming
        while len(buffer) - start >= _LENGTH.size:
            body = start + _LENGTH.size
            end = body + _LENGTH.unpack_from(buffer, start)[0]
            if end > len(buffer):
                break
            messages.append(self._decode(buffer[body:end]))
            start = end
        del buffer[:start]
        return messages
