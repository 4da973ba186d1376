"""Callbacks through which other libraries report results."""

from tuneyard.tune.compat.modules import import_submodules_on_use

import_submodules_on_use(globals())
