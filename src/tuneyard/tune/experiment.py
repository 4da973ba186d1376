"""`Trial`, the object that schedulers and callbacks receive."""

from tuneyard.model.trial import Trial
from tuneyard.tune.compat.modules import import_submodules_on_use

__all__ = ["Trial"]
import_submodules_on_use(globals())
