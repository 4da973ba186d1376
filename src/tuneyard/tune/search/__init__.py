"""Searchers. Those that need Optuna are in submodules, which load it."""

from tuneyard.search.domains import grid_search
from tuneyard.search.repeater import Repeater
from tuneyard.search.searcher import ConcurrencyLimiter, Searcher
from tuneyard.search.variants import BasicVariantGenerator
from tuneyard.tune.compat.modules import import_submodules_on_use

__all__ = ["BasicVariantGenerator", "ConcurrencyLimiter", "Repeater", "Searcher", "grid_search"]
import_submodules_on_use(globals())
