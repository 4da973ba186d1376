"""The trainable of `tuneyard job`: any command, on the terminal of whoever started it."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import tempfile
from typing import Any

from tuneyard.model.checkpoint import Checkpoint
from tuneyard.transport import wire
from tuneyard.trial import context

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)

_TICK = 0.05


def job(config: dict[str, Any]) -> dict[str, int]:
    """`config` has the "command", the "signal" for a recall, and the caller's "socket"."""
    context.get_checkpoint()  # Where it goes on from is the command's own business.
    while (status := _run(config)) is None:
        with tempfile.TemporaryDirectory() as nothing:
            context.report({}, checkpoint=Checkpoint(nothing))
    return {"status": status}


def _run(config: dict[str, Any]) -> int | None:
    """Its exit status, or None if it left for a recall."""
    with contextlib.ExitStack() as stack:
        connection, streams = None, [subprocess.DEVNULL, 1, 2]
        with contextlib.suppress(ConnectionRefusedError):  # On another node, the log stands in.
            connection = stack.enter_context(wire.connect(config["socket"]))
            streams = list(socket.recv_fds(connection, 1, 3)[1])
            for stream in streams:
                stack.callback(os.close, stream)
        try:
            process = subprocess.Popen(
                config["command"],
                stdin=streams[0],
                stdout=streams[1],
                stderr=streams[2],
                process_group=0,
            )
        except OSError as error:
            os.write(streams[2], f"tuneyard: {config['command'][0]}: {error.strerror}\n".encode())
            return 127 if isinstance(error, FileNotFoundError) else 126
        recalled = ended_by_user = False
        # After a recall, what a wrapper script has started still gets its time to save.
        while process.poll() is None or (recalled and _group_is_alive(process.pid)):
            readable = select.select([connection] if connection else [], [], [], _TICK)[0]
            numbers = list(connection.recv(64)) if readable and connection else []
            ended_by_user |= any(number in ENDING for number in numbers)
            if not recalled and context.should_checkpoint():
                recalled, numbers = True, [*numbers, config["signal"]]
            for number in numbers:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, number)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        return None if recalled and not ended_by_user else process.returncode


def _group_is_alive(group: int) -> bool:
    """Its orphans have become our children."""
    try:
        os.waitpid(-group, os.WNOHANG)
    except ChildProcessError:
        return False
    return True
