"""Model-based search."""

from tuneyard.search.optuna_search import OptunaSearch
from tuneyard.tune.compat.modules import import_submodules_on_use

__all__ = ["OptunaSearch"]
import_submodules_on_use(globals())
