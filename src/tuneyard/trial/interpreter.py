"""Setting up a template's Python, and those that its trials start, for saved code and pdb."""

import os
from pathlib import Path

from tuneyard.common.lazy import after_import
from tuneyard.trial import debugger, saved_code
from tuneyard.trial.command import hooks
from tuneyard.trial.messages import AsService, TrialWarning
from tuneyard.trial.program import Program
from tuneyard.trial.session import Session

_STARTUP = str(Path(__file__).with_name("command") / "startup")


def prepare(program: Program) -> None:
    debugger.install(_can_prompt, _prompt, after_import)
    if program.archive:
        code = saved_code.SavedCode(program.archive, lambda path: warn(saved_code.warning(path)))
        code.install()
        os.environ.update({saved_code.ARCHIVE: program.archive, "PYTHONPATH": python_path()})


def python_path() -> str:
    """With the folder from which any new Python imports our `sitecustomize`."""
    others = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    return os.pathsep.join(dict.fromkeys([_STARTUP, *others]))


def _own_session() -> Session | None:
    """None in a command that has been forked, and in any other child of the trial's process."""
    session = Session.current
    return session if session and session.pid == os.getpid() else None


def warn(text: str) -> None:
    """`text` continues a sentence that names the trial."""
    if session := _own_session():
        session.send(TrialWarning(text))
    else:
        hooks.warn(text)


def _can_prompt() -> bool:
    if (session := _own_session()) is None:
        return hooks.can_prompt()
    if isinstance(session.assignment.role, AsService):
        warn("goes on past breakpoint(), since a service cannot have a prompt.")
        return False
    return session.can_prompt()


def _prompt(text: str) -> str:
    session = _own_session()
    return session.prompt(text) if session else hooks.prompt(text)
