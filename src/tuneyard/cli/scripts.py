"""`tuneyard run`: a script that was written for Ray Tune."""

import importlib.util
import os
import sys
import traceback
from types import ModuleType

from tuneyard.driver import runtime
from tuneyard.tune import translate
from tuneyard.tune.compat import redirect
from tuneyard.tune.logger import TBXLoggerCallback


def run(script: str, arguments: list[str], engine: str | None) -> None:
    """Run it as `python` would, in this process, so that its exit status is its own."""
    redirect.install()
    if engine in ("local", "slurm"):
        redirect.keep_local()
    if importlib.util.find_spec("tensorboardX") and not os.environ.get(
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"
    ):
        translate.DEFAULT_CALLBACKS.append(TBXLoggerCallback)
    runtime.set_default_engine(engine)
    sys.argv[:] = [script, *arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = os.path.abspath(script)
    try:
        with open(script, "rb") as source:
            code = compile(source.read(), main.__file__, "exec", dont_inherit=True)
        exec(code, vars(main))
    except Exception as error:
        traceback.print_exception(
            type(error), error, error.__traceback__ and error.__traceback__.tb_next
        )
        sys.exit(1)
