"""What runs inside a command's Python processes: it tells the trial of W&B, TensorBoard and CUDA.

The command may use another environment, so this file imports nothing of tuneyard's, and must run
on Python 3.8.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

SOCKET = "TUNEYARD_SOCKET"
CONFIG = "TUNEYARD_CONFIG"
TRIAL_ID = "TUNEYARD_TRIAL_ID"
TRIAL_DIR = "TUNEYARD_TRIAL_DIR"

RETURNED = "objective"
"""The name of a bare number that a Hydra app returns."""

_GPU_INTERVAL = 0.5

_at_start: dict[str, str] = vars(sys).setdefault("_tuneyard_environment", {})
"""Kept in `sys`, because `sitecustomize` loads a second copy of this file."""


def variable(name: str) -> str:
    """One of the trial's variables, even if the script has cleared them. Empty outside a trial."""
    return os.environ.get(name) or _at_start.get(name, "")


def call(request: str, *arguments: Any, wait: bool = True) -> Any:
    """Ask the trial's process. Raises `SystemExit` if the trial is stopped instead."""
    import json
    import socket

    with socket.socket(socket.AF_UNIX) as connection, contextlib.suppress(ConnectionError):
        connection.settimeout(None)
        connection.connect("\0" + variable(SOCKET))
        connection.sendall(json.dumps([request, *arguments]).encode(), socket.MSG_NOSIGNAL)
        connection.shutdown(socket.SHUT_WR)
        if not wait:
            return None
        answer = b"".join(iter(functools.partial(connection.recv, 1 << 16), b""))
        if answer:
            return json.loads(answer)
    if wait:
        raise SystemExit(0)
    return None


def warn(text: str) -> None:
    """`text` continues a sentence that names the trial."""
    if variable(SOCKET):
        call("warn", text, wait=False)
    else:
        print(f"tuneyard: This process {text}", file=sys.stderr)


def can_prompt() -> bool:
    if not variable(SOCKET):
        warn("goes on past breakpoint(), since only a trial's own process can have a prompt.")
    return bool(variable(SOCKET) and call("can_prompt"))


def prompt(text: str) -> str:
    return str(call("prompt", text))


def install(after_import: Callable[[str, Callable[[Any], None]], None]) -> None:
    _at_start.update({name: variable(name) for name in (SOCKET, CONFIG, TRIAL_ID, TRIAL_DIR)})
    after_import("wandb", _hook_wandb)
    after_import("torch", lambda torch: torch.cuda._lazy_call(lambda: _start_capping(torch.cuda)))
    for writer in ("tensorboard", "tensorboardX"):
        after_import(writer, lambda _: sys.addaudithook(_announce_event_file))


def _announce_event_file(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and arguments[2] & os.O_CREAT and not isinstance(arguments[0], int):
        path = os.path.abspath(os.fsdecode(arguments[0]))
        if "tfevents" in os.path.basename(path):
            _announce_once(path)


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _announce_once(path: str) -> None:
    call("event_file", path, wait=False)


def _hook_wandb(wandb: Any) -> None:
    init = getattr(wandb, "init", None)  # A folder of W&B's logs can be imported, too.
    if init is None:
        return

    @functools.wraps(init)
    def hooked(*arguments: Any, **keywords: Any) -> Any:
        run = init(*arguments, **keywords)
        if "log" not in vars(run) or not hasattr(run.log, "by_tuneyard"):
            _hook_run(wandb, run)
        return run

    wandb.init = hooked


def _hook_run(wandb: Any, run: Any) -> None:
    import json

    # As in W&B's own sweeps, the script's defaults cannot overwrite these.
    lock = getattr(run.config, "merge_locked", run.config.update_locked)
    lock(json.loads(variable(CONFIG)), user="sweep", _allow_val_change=True)
    log, finish, logged = run.log, run.finish, {}

    def hooked_log(data: Mapping[str, Any], *arguments: Any, **keywords: Any) -> None:
        numbers = dict(_numbers(data))
        log(data, *arguments, **keywords)
        logged.update(numbers)
        call("wandb", numbers)

    def send_summary() -> None:
        """What the script has put there itself. Only a disabled run has it at hand."""
        summary = dict(_numbers(run.summary)) if isinstance(run.summary, dict) else {}
        own = {name: n for name, n in summary.items() if str(n) != str(logged.get(name))}
        logged.update(own)
        if own:
            call("wandb", own, wait=False)

    def hooked_finish(*arguments: Any, **keywords: Any) -> None:
        send_summary()
        finish(*arguments, **keywords)

    hooked_log.by_tuneyard = True  # type: ignore[attr-defined]
    if wandb.run is run:
        wandb.log = hooked_log
    run.log, run.finish = hooked_log, hooked_finish
    atexit.register(send_summary)


def _numbers(data: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in data.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{name}/")
        elif not isinstance(value, (str, bytes)):
            with contextlib.suppress(Exception):  # An image, a table or a larger tensor.
                number = value.item() if hasattr(value, "item") else value
                yield f"{prefix}{name}", number if type(number) is int else float(number)


def _start_capping(cuda: Any) -> None:
    """Keep PyTorch's allocator to the trial's share, as that changes, and tell its peak."""
    import threading

    applied: dict[str, float] = {}

    def apply(caps: dict[str, float]) -> None:
        for device, cap in caps.items():
            if cap != applied.get(device, 1.0):
                cuda.set_per_process_memory_fraction(float(cap), int(device))
                cuda.empty_cache()
        applied.update(caps)

    def follow(device: int) -> None:
        while True:
            time.sleep(_GPU_INTERVAL)
            apply(call("gpu", cuda.max_memory_reserved(device), cuda.memory_reserved(device)))

    apply(call("gpu", 0, 0))
    if len(applied) == 1:
        threading.Thread(target=follow, args=(0,), name="tuneyard", daemon=True).start()
