"""The trial that schedulers and callbacks are handed."""

from tuneyard.model.trial import Trial
from tuneyard.tune.compat.modules import import_submodules_on_use

__all__ = ["Trial"]
import_submodules_on_use(globals())
