"""The searcher of BOHB."""

from tuneyard.search.bohb import TuneBOHB
from tuneyard.tune.compat.modules import import_submodules_on_use

__all__ = ["TuneBOHB"]
import_submodules_on_use(globals())
