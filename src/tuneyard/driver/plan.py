"""An experiment's settings, checked and in the driver's own terms."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tuneyard.common.nested import Config
from tuneyard.common.placement import PlacementGroupFactory
from tuneyard.core.reasons import Added, Edited
from tuneyard.core.resources import MEMORY
from tuneyard.core.state import Rules
from tuneyard.model.ray_trial import TrialSettings
from tuneyard.model.retention import Retention
from tuneyard.model.trial import Trial
from tuneyard.policies.callback import Callback
from tuneyard.policies.resizing import ResourceChangingScheduler
from tuneyard.policies.scheduler import TrialScheduler
from tuneyard.policies.stoppers import Stopper
from tuneyard.search.searcher import Searcher, as_list
from tuneyard.store.bucket.sync import SyncRules
from tuneyard.store.storage import Storage
from tuneyard.store.user_commands import Change
from tuneyard.store.values import Stored

_COUNTLESS = 2**53
"""An experiment with more trials than this never runs out of them, so we do not count them."""


@dataclass(kw_only=True)
class Search:
    """The part of a plan that `tuneyard edit` can change, and that needs no trainable."""

    space: Config
    space_as_typed: dict[str, str]
    num_samples: int
    added: Sequence[Config]
    """The configs that the user has chosen. Each is run before the searcher is asked again."""
    trial_count: int | None = None
    """How many trials there will be, counting every point of a grid. None is without end."""
    metric: str | None
    mode: str | None
    searcher: Searcher
    scheduler: TrialScheduler
    stopper: Stopper | None
    max_running: int | None
    share: Mapping[str, float | str]
    """Amounts that take the place of those which the trainable asks for."""
    spellings: dict[str, dict[str, str]]
    """How the user has typed the values of edits. The trials share this dict."""
    editor: "Callable[[Search, Change, SoFar], Revision]"
    """Makes a change to this object, or raises `ValueError` and leaves it as it is."""

    def count_trials(self) -> None:
        count = self.searcher._trial_count(self.num_samples)
        is_countless = count is None or count > _COUNTLESS
        self.trial_count = None if is_countless else (count or 0) + len(self.added)


class SoFar(NamedTuple):
    """What an experiment has done so far, against which a change is checked."""

    trials: Sequence[Trial]
    seconds: float
    check_share: Callable[[Mapping[str, float | str]], None]
    """Raises `ValueError` if a trial with these amounts could never run."""


class Revision(NamedTuple):
    """A change that has been made, as the journal is to keep it."""

    settings: dict[str, Stored]
    reasons: list[Edited | Added]


@dataclass(kw_only=True)
class Plan(Search):
    """Everything that the driver needs to run an experiment. `tune/translate.py` makes it."""

    trainable: Any
    set_up: Sequence[str]
    """Modules whose `install()` must run before the trainable is loaded."""
    trainable_name: str
    own_package: str
    """The package that defines the trainable. It is the user's code even if it is installed."""
    libraries: Sequence[str] = ()
    """Those that it will import, beyond the ones that its pickle refers to."""
    runs_commands: bool = False
    reuses_processes: bool = False
    command_line: Callable[[Trial], str] | None = None
    can_continue: bool = False
    """`tuneyard continue` can go on with it."""
    own_resources: PlacementGroupFactory | Callable[[Config], PlacementGroupFactory]
    """What the trainable asks for."""
    callbacks: Sequence[Callback]
    rules: Rules
    fail_fast: bool | str
    retention: Retention
    checkpoint_frequency: int
    name_trial: Callable[[Trial], str] | None
    name_folder: Callable[[Trial], str] | None
    start_in_trial_folder: bool
    logs: tuple[str, str]
    sync: SyncRules
    verbose: int
    echo: bool
    """What trials print is shown on the console."""
    trial_settings: TrialSettings

    @property
    def resources(self) -> PlacementGroupFactory | Callable[[Config], PlacementGroupFactory]:
        return self.resources_for if callable(self.own_resources) else self.resources_for({})

    @property
    def books_memory(self) -> bool:
        """Whether a trial may come to reserve memory, so that other programs' must be counted."""
        if callable(self.resources) or isinstance(self.scheduler, ResourceChangingScheduler):
            return True
        return MEMORY in self.resources.required_resources

    @property
    def vital_keys(self) -> list[str]:
        """The keys of a result without which trials cannot be compared, the objective first."""
        keys = [*as_list(self.metric), *as_list(self.searcher.metric)]
        return list(dict.fromkeys([*keys, *self.scheduler._needed_keys()]))

    @property
    def used_keys(self) -> list[str]:
        keys = [*self.vital_keys, *as_list(self.retention.attribute)]
        return list(dict.fromkeys([*keys, *(self.stopper._needed_keys() if self.stopper else ())]))

    def how_to_go_on(self, storage: Storage) -> str:
        if self.can_continue:
            return f"tuneyard continue {shlex.quote(str(storage))}"
        return f"tune.Tuner.restore({storage.restore_arguments()}).fit()"

    def resources_for(self, config: Config) -> PlacementGroupFactory:
        own = self.own_resources
        return (own(config) if callable(own) else own).with_own(self.share)
