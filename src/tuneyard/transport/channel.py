"""Typed messages, and file descriptors, over a Unix socket."""

import os
import socket
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from msgspec import msgpack

from tuneyard.common import big_ints
from tuneyard.system import sockets

T = TypeVar("T")

_LENGTH = struct.Struct("!I")
_CHUNK = 1 << 16


class Channel(Generic[T]):
    """One end of a connection that carries length-prefixed msgspec messages.

    On a non-blocking socket, `send` queues what does not fit and `flush` sends the rest later.
    When the peer closes or dies, `ended` becomes true; no exception is raised.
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
        """Send messages in one write. The channel closes `fds` once it has sent them."""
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
                sent = sockets.send(self.socket, data, fds)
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
        """Every message that has arrived. With `wait`, at least one, unless the peer has closed."""
        messages: list[T] = []
        while not self.ended:
            size = self._read(wait and not messages)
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

    def _read(self, wait: bool) -> int:
        try:
            data, fds = sockets.receive(self.socket, _CHUNK, wait)
        except BlockingIOError:
            return 0
        except ConnectionError:
            data, fds = b"", []
        self.fds += fds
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
