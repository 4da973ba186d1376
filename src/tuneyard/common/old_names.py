"""Keeps the module names of release 0.1.0 importable, because its pickles refer to them.

Those pickles are not only in journals. They are also in services' files and in users' own
checkpoints, which a plain `pickle.load` has to open, so an unpickler of ours would not be enough.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "tuneyard.engines.ray.inside": "tuneyard.engines.ray.in_trial",
    "tuneyard.node": "tuneyard.agent",
    "tuneyard.store.checkpoint": "tuneyard.model.checkpoint",
    "tuneyard.store.trial": "tuneyard.model.trial",
    "tuneyard.worker": "tuneyard.trial",
    "tuneyard.worker.context": "tuneyard.trial.context",
    "tuneyard.worker.crew": "tuneyard.trial.run_workers",
    "tuneyard.worker.messages": "tuneyard.trial.messages",
    "tuneyard.worker.meter": "tuneyard.trial.progress",
    "tuneyard.worker.service": "tuneyard.trial.service_client",
    "tuneyard.worker.trainable": "tuneyard.trial.trainable",
}
_RENAMED = {"Ending": "EndReason", "Meter": "ProgressTracker"}


class _OldModules:
    """An import hook that makes each old module as a view of the one that took its place."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, cls, is_package=True) if name in _MOVED else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        home = importlib.import_module(_MOVED[module.__name__])

        def find(name: str) -> object:
            return getattr(home, _RENAMED.get(name, name))

        vars(module)["__getattr__"] = find


def install() -> None:
    sys.meta_path.append(_OldModules)
