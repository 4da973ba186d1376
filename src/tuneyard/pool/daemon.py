"""The daemon's socket. No client can make it wait, or take much of its time or memory."""

import asyncio
import contextlib
import fcntl
import logging
import os
import signal
import socket
import struct
import time
from collections import Counter

import msgspec

from tuneyard.agent.gpu import nvml
from tuneyard.common.errors import TuneError
from tuneyard.pool import protocol
from tuneyard.pool.clients import Client, ProtocolError
from tuneyard.pool.settings import Settings
from tuneyard.pool.state import MAX_EXPERIMENTS_EACH, PoolState

_TICK = 0.1
_GREETING = 5.0
_MIN_GAP = 0.01
_TIME_EACH = 0.1
"""The part of the daemon's time that one user's messages may take."""
_CREDENTIALS = struct.Struct("3i")

log = logging.getLogger("tuneyard")


def serve(settings: Settings) -> None:
    try:
        for path in (settings.socket, settings.state):
            path.parent.mkdir(parents=True, exist_ok=True)
        with open(settings.socket.with_suffix(".lock"), "w") as lock, nvml.nvml():
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise TuneError(f"Another daemon already serves {settings.socket}.") from None
            asyncio.run(_Daemon(settings).run())
    except OSError as error:
        raise TuneError(
            f"Cannot serve: {error}. Check socket and state in the pool file."
        ) from error


class _Daemon:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._books = PoolState(settings)
        self._writers: dict[Client, asyncio.StreamWriter] = {}
        self._told: dict[Client, protocol.Pieces] = {}
        self._connections: Counter[int] = Counter()
        self._turns: dict[int, float] = {}
        self._stirred = asyncio.Event()

    async def run(self) -> None:
        path, stop = self._settings.socket, asyncio.Event()
        self._books.save()
        server = await asyncio.start_unix_server(self._talk, path, limit=protocol.MAX_LINE)
        os.chmod(path, 0o666)  # Anyone may connect. The kernel tells us who it is.
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        print(f"Serving {len(self._settings.teams)} teams at {path}", flush=True)
        while not stop.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stirred.wait(), _TICK)
            self._stirred.clear()
            began = time.monotonic()
            self._settle()
            await asyncio.sleep(max(_MIN_GAP, time.monotonic() - began))
        server.close()
        self._books.save()

    def _settle(self) -> None:
        try:
            self._books.settle(self._writers)
        except OSError as error:
            log.error("Cannot save the pool's state, so a restart would forget grants: %s", error)
        for client, pieces in self._books.pieces().items():
            if (writer := self._writers.get(client)) and self._told.get(client) != pieces:
                self._told[client] = pieces
                writer.write(protocol.encode(pieces))
                if writer.transport.get_write_buffer_size() > protocol.MAX_LINE:
                    writer.transport.abort()

    async def _talk(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = writer.get_extra_info("socket").getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
        )
        pid, uid, _ = _CREDENTIALS.unpack(peer)
        self._connections[uid] += 1
        try:
            if self._connections[uid] > MAX_EXPERIMENTS_EACH + 8:
                raise ProtocolError("you have too many connections.")
            match await asyncio.wait_for(self._next(reader, uid), _GREETING):
                case protocol.Join() as join:
                    await self._attend(self._books.join(uid, pid, join), reader, writer)
                case protocol.AskStatus():
                    writer.write(protocol.encode(self._books.status()))
        except (
            ProtocolError,
            msgspec.DecodeError,
            asyncio.LimitOverrunError,
            RecursionError,
            UnicodeError,
        ) as error:
            writer.write(protocol.encode(protocol.Refusal(str(error)[:300])))
        except (OSError, EOFError, asyncio.CancelledError):
            pass
        finally:
            self._connections[uid] -= 1
            writer.close()

    async def _attend(
        self, client: Client, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        if client in self._writers:
            self._writers[client].transport.abort()
        self._writers[client] = writer
        self._told.pop(client, None)
        writer.write(
            protocol.encode(protocol.Welcome(self._settings.server, dict(self._settings.uuids)))
        )
        try:
            while isinstance(
                position := await self._next(reader, client.identity.uid), protocol.Position
            ):
                if self._writers.get(client) is writer:
                    began = time.monotonic()
                    self._books.take(client, position)
                    self._charge(client.identity.uid, began)
                    self._stirred.set()
        finally:
            if self._writers.get(client) is writer:
                del self._writers[client]
                self._told.pop(client, None)

    async def _next(self, reader: asyncio.StreamReader, uid: int) -> protocol.ToDaemon:
        line = await reader.readuntil()
        await asyncio.sleep(max(_MIN_GAP / 10, self._turns.get(uid, 0) - time.monotonic()))
        began = time.monotonic()
        try:
            return protocol.to_daemon.decode(line)
        finally:
            self._charge(uid, began)

    def _charge(self, uid: int, began: float) -> None:
        took = time.monotonic() - began
        self._turns[uid] = max(self._turns.get(uid, 0), began) + took / _TIME_EACH
