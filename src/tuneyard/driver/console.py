"""The driver's console as trials use it: for what they print, and for a debugger's prompt."""

import os
import select
import sys
import time
from collections import deque

from tuneyard.agent.messages import ForConsole, Printed, Prompted, ToProcess
from tuneyard.common.text import output_lines
from tuneyard.driver.loop import Loop
from tuneyard.trial.messages import Typed
from tuneyard.ui.reporters import Reporter, say, write
from tuneyard.ui.trial_output import TrialOutput

_KEEP_TERMINAL = 1.0
"""Seconds for which a debugger keeps the terminal after a line, in case it prompts again."""


def has_terminal() -> bool:
    return os.isatty(0) and os.isatty(1) and sys.stdout is not None and sys.stdout.isatty()


class Console:
    """Gives the terminal to one debugger at a time. Other output waits meanwhile."""

    def __init__(self, loop: Loop, reporter: Reporter) -> None:
        self._loop = loop
        self._reporter = reporter
        self._output = TrialOutput(reporter)
        self._prompts: deque[Prompted] = deque()
        self._debugged: Prompted | None = None
        self._answered_at: float | None = None

    def hear(self, message: ForConsole) -> None:
        is_debugged = self._debugged and _attempt(self._debugged) == _attempt(message)
        match message:
            case Printed() if is_debugged:
                write("".join(f"{line}\n" for line in output_lines(message.lines)))
            case Printed():
                self._output.add(message.name, message.lines, message.skipped)
            case Prompted() if is_debugged:
                self._show(message)
            case Prompted():
                self._prompts.append(message)

    def tick(self) -> None:
        if self._debugged:
            self._follow(self._debugged)
        elif self._prompts:
            self._output.close()
            self._reporter.hide(True)
            say(f"{self._prompts[0].name} is at a breakpoint.")
            self._show(self._prompts.popleft())
        else:
            self._output.show()

    def close(self) -> None:
        self._release()
        self._output.close()

    def _show(self, prompt: Prompted) -> None:
        self._debugged, self._answered_at = prompt, None
        write("\n".join(output_lines(prompt.text.encode())))

    def _follow(self, prompt: Prompted) -> None:
        loop = self._loop
        is_alive = loop.core.expects(*_attempt(prompt)) or prompt.trial in loop.children.alive
        if not is_alive or time.monotonic() > (self._answered_at or float("inf")) + _KEEP_TERMINAL:
            self._release()
        elif self._answered_at is None and _has_line():
            self._answered_at = time.monotonic()
            line = os.read(0, 1 << 16).decode(errors="replace")
            loop.outbox.messages.append(ToProcess(*_attempt(prompt), Typed(line)))

    def _release(self) -> None:
        if self._debugged:
            self._debugged = None
            self._reporter.hide(False)


def _attempt(message: ForConsole) -> tuple[int, int]:
    return message.trial, message.attempt


def _has_line() -> bool:
    """Not while the sweep is in the shell's background, where reading would stop it."""
    try:
        if os.tcgetpgrp(0) != os.getpgrp():
            return False
    except OSError:  # It is not our controlling terminal, so no shell manages it for us.
        pass
    return bool(select.select([0], [], [], 0)[0])
