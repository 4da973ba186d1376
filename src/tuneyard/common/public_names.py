"""The names under which our classes and functions, and Optuna's, are stored.

A pickle normally names the module that defines a class, so moving that file would make stored
experiments unreadable. We store a name that users can import instead. No name here may ever be
withdrawn.
"""

import functools
import pkgutil
import sys

STORED_MODULE = "tuneyard.tune.stored"

UNEXPORTED = {
    "StoredCheckpoint": "tuneyard.model.trial:StoredCheckpoint",
    "Command": "tuneyard.trial.command.trainable:Command",
    "job": "tuneyard.trial.command.job:job",
    "HydraCommand": "tuneyard.tune.sweep.hydra_command:HydraCommand",
    "StoredCommand": "tuneyard.tune.settings:StoredCommand",
    "LimitedSearch": "tuneyard.tune.sweep.wandb_policies:LimitedSearch",
    "WandbDistribution": "tuneyard.tune.sweep.wandb_spaces:WandbDistribution",
    "WandbHyperband": "tuneyard.tune.sweep.wandb_policies:WandbHyperband",
    "EndReason": "tuneyard.core.reasons:EndReason",
    "Failure": "tuneyard.model.trial:Failure",
    "ObjectRef": "tuneyard.tune.compat.object_store:ObjectRef",
    "Progress": "tuneyard.model.trial:Progress",
    "Normal": "tuneyard.search.domains:Normal",
    "Grid": "tuneyard.search.space:Grid",
    "GridAxis": "tuneyard.search.space:_Axis",
    "NumpyRandomState": "tuneyard.search.samplers:NumpyRandomState",
    "OptunaSpace": "tuneyard.search.optuna_space:OptunaSpace",
    "OptunaDomain": "tuneyard.search.parameters:Native",
    "HyperBandBracket": "tuneyard.policies.hyperband:_Bracket",
    "Mutations": "tuneyard.policies.mutation:Mutations",
    "PopulationMember": "tuneyard.policies.pbt:_Member",
    "Promotions": "tuneyard.policies.promotion:Promotions",
    "RankingScheduler": "tuneyard.policies.scheduler:RankingScheduler",
    "MeasuredPeak": "tuneyard.policies.sizing:_Record",
    "ThresholdStopper": "tuneyard.policies.stoppers:ThresholdStopper",
    "ServiceAddress": "tuneyard.trial.messages:Address",
    "ServiceHandle": "tuneyard.trial.service_client:ServiceHandle",
    "ServiceMethod": "tuneyard.trial.service_client:Method",
    "Table": "tuneyard.common.state:Table",
    "UserState": "tuneyard.common.state:UserState",
    "from_main": "tuneyard.common.pickling:_from_main",
    "optuna_object": "tuneyard.store.optuna_objects:build",
    "ray_object": "tuneyard.engines.ray.in_trial:_load",
    "remote_path": "tuneyard.model.remote:from_storage",
    "reference": "tuneyard.store.pickles:reference",
}
"""What stored objects need but no public module exports, with where each is defined today.
`STORED_MODULE` serves these names. When you move or rename one, change only its value here."""

_EXPORTED = {
    "tuneyard": "Slurm init run_workers service should_checkpoint",
    "tuneyard.tune": """
        Callback Checkpoint CheckpointConfig CLIReporter Experiment ExperimentAnalysis FailureConfig
        JupyterNotebookReporter PlacementGroupFactory ProgressReporter Result ResultGrid RunConfig
        Stopper SyncConfig Trainable TuneConfig TuneContext TuneError Tuner checkpoint_dir choice
        create_scheduler create_searcher get_checkpoint get_context get_trial_dir get_trial_id
        get_trial_name get_trial_resources grid_search is_session_enabled lograndint loguniform
        qlograndint qloguniform qrandint qrandn quniform randint randn register_trainable report
        run sample_from uniform with_parameters with_resources ResumeConfig register_env
        run_experiments command""",
    "tuneyard.tune.error": "ServiceError StorageError TrialError",
    "tuneyard.tune.experiment": "ExportFormat Trial",
    "tuneyard.tune.schedulers": """
        AsyncHyperBandScheduler FIFOScheduler FreezeThawScheduler HyperBandForBOHB
        HyperBandScheduler MedianStoppingRule PopulationBasedTraining
        PopulationBasedTrainingReplay ResourceChangingScheduler TrialScheduler""",
    "tuneyard.tune.schedulers.resource_changing_scheduler": """
        DistributeResources DistributeResourcesToTopJob""",
    "tuneyard.tune.search": """
        BasicVariantGenerator ConcurrencyLimiter Repeater SearchAlgorithm SearchGenerator
        Searcher""",
    "tuneyard.tune.search.bohb": "TuneBOHB",
    "tuneyard.tune.search.hyperopt": "HyperOptSearch",
    "tuneyard.tune.search.optuna": "OptunaSearch",
    "tuneyard.tune.search.sample": """
        BaseSampler Categorical Domain Float Function Grid Integer LogUniform Normal Quantized
        Sampler Uniform""",
    "tuneyard.tune.stopper": """
        CombinedStopper ExperimentPlateauStopper FunctionStopper MaximumIterationStopper
        NoopStopper TimeoutStopper TrialPlateauStopper""",
}
_OPTUNA_MODULES = (
    "optuna.distributions",
    "optuna.pruners",
    "optuna.samplers",
    "optuna.samplers.nsgaii",
    "optuna.search_space",
    "optuna.storages",
    "optuna.storages.journal",
    "optuna.study",
    "optuna.trial",
)

_EXPORTERS = {name: module for module, names in _EXPORTED.items() for name in names.split()}
_STORED_NAMES = {home: name for name, home in UNEXPORTED.items()}


def public_name(module: str, qualname: str) -> str | None:
    """The lasting name, as "module:name", of what `module` defines. None if it has none."""
    is_known = isinstance(module, str) and module.startswith(("tuneyard.", "optuna."))
    return _look_up(module, qualname) if is_known else None


def is_internal_package(name: str) -> bool:
    return name.startswith("tuneyard.") and name.count(".") == 1 and name != "tuneyard.tune"


@functools.cache
def _look_up(module: str, qualname: str) -> str | None:
    name, dot, member = qualname.partition(".")
    if stored := _STORED_NAMES.get(f"{module}:{name}"):
        return f"{STORED_MODULE}:{stored}{dot}{member}"
    if module.startswith("optuna."):
        exporters = [m for m in _OPTUNA_MODULES if name in _exports(m)]
        return f"{exporters[0]}:{qualname}" if exporters else None
    if (
        name in _EXPORTERS
        and pkgutil.resolve_name(f"{_EXPORTERS[name]}:{name}").__module__ == module
    ):
        return f"{_EXPORTERS[name]}:{qualname}"
    return None


def _exports(module: str) -> list[str]:
    return [name for name in dir(sys.modules.get(module)) if not name.startswith("_")]
