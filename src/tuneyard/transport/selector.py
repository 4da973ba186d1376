"""Serving many channels from one thread."""

import selectors
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tuneyard.transport.channel import Channel

T = TypeVar("T")


class ChannelSelector:
    """Waits on many channels, and calls back when one can be read. No peer can block it."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()

    def add(self, channel: Channel[T], on_readable: Callable[[], object]) -> None:
        channel.socket.setblocking(False)
        self._selector.register(channel.socket, selectors.EVENT_READ, (channel, on_readable))

    def remove(self, channel: Channel[T]) -> None:
        if channel.socket.fileno() >= 0:
            self._selector.unregister(channel.socket)
            channel.close()

    def send(self, channel: Channel[T], *messages: Any, fds: Sequence[int] = ()) -> None:
        if not channel.ended:
            channel.send(*messages, fds=fds)
            if channel.backlog:
                self._listen(channel, selectors.EVENT_READ | selectors.EVENT_WRITE)

    def wait(self, timeout: float) -> None:
        for key, events in self._selector.select(timeout):
            channel, on_readable = key.data
            if events & selectors.EVENT_WRITE and not channel.ended:
                channel.flush()
                if not channel.backlog:
                    self._listen(channel, selectors.EVENT_READ)
            if events & selectors.EVENT_READ and not channel.ended:
                on_readable()

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            self.remove(key.data[0])
        self._selector.close()

    def _listen(self, channel: Channel[T], events: int) -> None:
        self._selector.modify(channel.socket, events, self._selector.get_key(channel.socket).data)
