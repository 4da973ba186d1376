"""Ray Tune's import paths that have no file here, and advice for the names that are not offered."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tuneyard.common.errors import did_you_mean

PACKAGE = "tuneyard.tune"

_HOMES = {
    "analysis": "tune.compat.analysis",
    "analysis.experiment_analysis": "tune.compat.analysis",
    "callback": "policies.callback",
    "execution": "common.placement",
    "execution.placement_groups": "common.placement",
    "experiment.trial": "model.trial",
    "logger.logger": "tune.logger",
    "logger.tensorboardx": "tune.logger",
    "registry": "tune.compat.run",
    "result": "tune.compat.keys",
    "sample": "search.domains",
    "search.bohb.bohb_search": "search.bohb",
    "search.concurrency_limiter": "search.searcher",
    "search.optuna.optuna_search": "search.optuna_search",
    "search.repeater": "search.repeater",
    "search.searcher": "search.searcher",
    "search.suggestion": "search.searcher",
    "stopper.stopper": "policies.stoppers",
    "syncer": "tune.compat.settings",
    "trainable.trainable": "trial.trainable",
    "trainable.trainable_fn_utils": "tune.compat.keys",
    "trial": "model.trial",
    "tune": "tune.compat.run",
    "tune_config": "tune.config",
    "utils.placement_groups": "common.placement",
    "utils.util": "tune.utils",
}
_OPTUNA = "Use OptunaSearch from tune.search.optuna"
NOT_OFFERED = {
    **dict.fromkeys(["ax", "bayesopt", "hebo", "nevergrad", "zoopt", "skopt"], _OPTUNA),
    **dict.fromkeys(["pb2", "PB2", "PopulationBasedTrainingReplay"], "Use PopulationBasedTraining"),
    **dict.fromkeys(["keras", "lightgbm"], "Call tune.report() from a callback of your own"),
    **dict.fromkeys(["Experiment", "run_experiments"], "Use tune.Tuner, once for each experiment"),
    **dict.fromkeys(["Logger", "UnifiedLogger", "DEFAULT_LOGGERS"], "Use a LoggerCallback"),
    **dict.fromkeys(["wandb", "mlflow", "comet"], "Use its callback from ray.air.integrations"),
    **dict.fromkeys(["create_scheduler", "create_searcher"], "Import it from tune itself"),
    "DEFAULT_RESULTS_DIR": "Results go to ~/tuneyard_results",
    "NoopLogger": "Leave it out",
    "SearchAlgorithm": "Subclass Searcher",
    "validate_save_restore": "Call the trainable's save() and restore() yourself",
    "DistributeResourcesToTopJob": "Use DistributeResources, or a function of your own",
    "ResumeConfig": "Use the arguments of Tuner.restore()",
    "register_env": "RLlib needs Ray Tune itself. Make the environment in the trainable",
}


def missing(module: str, name: str, known: Iterable[str]) -> Exception:
    """The error for a name that `module` lacks.

    Advice comes as an ImportError, because `from ... import` replaces an AttributeError's text.
    """
    if name in NOT_OFFERED:
        return ImportError(f"tuneyard does not offer {module}.{name}. {NOT_OFFERED[name]}.")
    return AttributeError(
        f"module {module!r} has no attribute {name!r}.{did_you_mean(name, known)}"
    )


def import_submodule(package: str, name: str) -> ModuleType:
    """Resolve the attribute `package.name` by importing it, or explain why there is none."""
    if not name.startswith("_") and name not in NOT_OFFERED:
        try:
            return importlib.import_module(f"{package}.{name}")
        except ModuleNotFoundError as error:
            if not (error.name or "").endswith(f".{name}"):
                raise
    raise missing(package, name, vars(sys.modules[package]).get("__all__", ()))


def import_submodules_on_use(namespace: dict[str, Any]) -> None:
    """Make the module with these globals a package whose submodules need no import statement.

    A trial does not run the script's imports again, so each step of a dotted name such as
    `ray.tune.search.optuna.OptunaSearch` has to import itself.
    """
    namespace.setdefault("__path__", [])  # Ray has packages where we have plain modules.
    namespace.setdefault("__getattr__", functools.partial(import_submodule, namespace["__name__"]))


class Alias:
    """An import loader that supplies a module which was made or found under another name."""

    def __init__(self, get: Callable[[], ModuleType]) -> None:
        self._get = get

    def spec(self, name: str) -> ModuleSpec:
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        found = sys.modules[module.__name__] = self._get()
        import_submodules_on_use(vars(found))


class _Finder:
    """Supplies the modules in `_HOMES`. It is the last finder, so real files take precedence."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        inner = name.removeprefix(f"{PACKAGE}.")
        if inner == name:
            return None
        if inner.partition(".")[0] == "suggest":
            home = f"{PACKAGE}.search{inner.removeprefix('suggest')}"
        elif inner in _HOMES:
            home = f"tuneyard.{_HOMES[inner]}"
        elif (last := name.rpartition(".")[2]) in NOT_OFFERED:
            raise ImportError(f"tuneyard does not offer {name}. {NOT_OFFERED[last]}.")
        else:
            return None
        return Alias(lambda: view_of(name, importlib.import_module(home))).spec(name)


def view_of(name: str, home: ModuleType) -> ModuleType:
    """A copy of `home` under another name. Importing a submodule would change the original."""
    view = ModuleType(name)
    vars(view).update({key: value for key, value in vars(home).items() if key[:2] != "__"})
    return view


def install() -> None:
    sys.meta_path.append(_Finder)
