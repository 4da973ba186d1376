"""Making a trial out of a searcher's suggestion."""

import contextlib
import os
import random
import time
from pathlib import Path
from typing import Any

from tuneyard.common.equality import is_equal
from tuneyard.common.errors import TuneError
from tuneyard.common.nested import Config, KeyPath, lookup, merge, path_name, search
from tuneyard.common.text import file_name
from tuneyard.driver.plan import Plan
from tuneyard.model.trial import Trial
from tuneyard.search.space import draw_config, is_variable, parameters, refuse_grids, variables

_MAX_FOLDER_NAME = 130


class TrialFactory:
    """Completes a suggested config, and gives the trial its id, its name and its folder."""

    def __init__(self, plan: Plan, folder: Path, prefix: str, trials: list[Trial]) -> None:
        self._plan = plan
        self._folder = folder
        self._unnamed = os.path.join(folder, "")
        """The path of a trial that is being named, from which it can tell its experiment."""
        self._prefix = prefix
        self._trials = trials
        self._space: Config | None = None
        self._variables: list[KeyPath] = []
        self._date = time.strftime("%Y-%m-%d_%H-%M-%S")
        self._rng = random.Random()
        self._taken = {os.path.basename(trial.local_path) for trial in trials}

    def next_id(self) -> str:
        return f"{self._prefix}_{len(self._trials):05d}"

    def make(self, suggestion: Config, is_added: bool) -> Trial:
        plan, number = self._plan, len(self._trials)
        if self._space is not plan.space:  # An edit replaces it.
            self._space, self._variables = plan.space, variables(plan.space)
        config = merge(plan.space, suggestion)
        if variables(config):  # The searcher left some to chance.
            refuse_grids(config, type(plan.searcher).__name__)
            config = draw_config(config, self._rng)
        varied = self._varied(config, suggestion)
        if is_added:  # The user may have given a constant another value.
            varied |= _changed_constants(plan.space, config)
        words = ",".join(f"{path[-1]}={_brief(value)}" for path, value in varied.items())
        trial = Trial(
            number=number,
            trial_id=self.next_id(),
            trainable_name=plan.trainable_name,
            config=config,
            evaluated_params={path_name(path): value for path, value in varied.items()},
            experiment_tag=f"{number}_{words}" if words else str(number),
            placement_group_factory=plan.resources_for(config),
            settings=plan.trial_settings,
            local_path=self._unnamed,
            is_added=is_added,
            spellings=plan.spellings,
        )
        trial.name = str(plan.name_trial(trial) if plan.name_trial else trial)
        trial.local_path = os.path.join(self._folder, self._folder_name(trial))
        return trial

    def _varied(self, config: Config, suggestion: Config) -> dict[KeyPath, Any]:
        """The values that were chosen: at the space's variables, or added by the searcher."""
        added = {key: value for key, value in suggestion.items() if key not in self._plan.space}
        varied = dict(search(added, lambda value: not isinstance(value, dict)))
        for path in self._variables:
            with contextlib.suppress(LookupError, TypeError):
                varied[path] = lookup(config, path)
        return varied

    def _folder_name(self, trial: Trial) -> str:
        if self._plan.name_folder is None:
            name = f"{file_name(trial.name)[:60]}_{trial.experiment_tag}"
            if trial.trial_id not in name:
                name = f"{trial.trial_id}_{name}"
            return f"{file_name(name)[:_MAX_FOLDER_NAME]}_{self._date}"
        name = str(self._plan.name_folder(trial)).replace("/", "_")
        if name in ("", ".", "..") or "\0" in name or len(os.fsencode(name)) > 230:
            raise TuneError(f"trial_dirname_creator returned {name!r}, which cannot name a folder.")
        # Two trials never share a folder, whatever the user's function returns.
        if name in self._taken or os.path.lexists(self._folder / name):
            return f"{name}_{trial.trial_id}"
        self._taken.add(name)
        return name


def _changed_constants(space: Config, config: Config) -> dict[KeyPath, Any]:
    constants = ((path, value) for path, value in parameters(space) if not is_variable(value))
    chosen = ((path, value, lookup(config, path)) for path, value in constants)
    return {path: new for path, old, new in chosen if not is_equal(old, new)}


def _brief(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}"
    return file_name(getattr(value, "__name__", None) or str(value))[:40]
