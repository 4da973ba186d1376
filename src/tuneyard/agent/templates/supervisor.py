"""The parent of a template. It runs no one's code, so it is always free to clean up.

When the agent or the template is gone, however that came about, it kills all that is below it.
"""

import contextlib
import os
import signal
import sys

from tuneyard.system import processes

_PATIENCE = 0.1


def main() -> None:
    control, agent = map(int, sys.argv[1:3])
    processes.adopt_orphans()
    # A batch system sends TERM to every process of a job. It is the driver's to act on.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    wakers = {signal.SIGCHLD, signal.SIGHUP}
    signal.pthread_sigmask(signal.SIG_SETMASK, wakers)
    template_pid = os.fork()
    if template_pid == 0:
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        processes.die_with_parent()
        from tuneyard.agent.templates import template

        template.main(control)

    # Polled, since a parent-death signal would also come when the agent's thread ends.
    while os.getppid() == agent and template_pid not in processes.reap():
        if processes.wait_for_signal(wakers, _PATIENCE) == signal.SIGHUP:
            break
    while killed := processes.kill_children():
        for pid in killed:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
    # Only now does the agent see the control socket close, and so it knows that all are gone.
    os._exit(0)
