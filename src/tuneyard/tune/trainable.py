"""Attaching data and resources to a trainable, and reading them back."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from tuneyard.common.nested import Config
from tuneyard.common.placement import PlacementGroupFactory, as_placement
from tuneyard.trial.trainable import HAS_PARAMETERS, Trainable, is_trainable_class, overrides

__all__ = ["Trainable", "with_parameters", "with_resources"]

_RESOURCES = "_tuneyard_resources"
"""The attribute for a trainable's resources. They are in a list, or a function would be bound."""
_ACTOR_PACKAGES = ("ray.rllib.", "tuneyard.engines.ray.")


def with_parameters(trainable: Any, **kwargs: Any) -> Any:
    """Pass large values to a function, or to a class's `setup`, outside the config.

    They are written once, and the trials share the memory of any NumPy arrays among them.
    """
    _check_kind(trainable)
    if not isinstance(trainable, type):
        return _wrap(trainable, kwargs)

    def setup(self: Trainable, config: Config, **more: Any) -> None:
        trainable.setup(self, config, **kwargs | more)  # type: ignore[attr-defined]

    return _subclass(trainable, setup=setup, **{HAS_PARAMETERS: True})


def with_resources(trainable: Any, resources: Any) -> Any:
    """Say what each trial needs: as a dict, a `PlacementGroupFactory`, or a function of the config.

    What is not named is not reserved, so `{"gpu": 1}` holds no CPU.
    """
    _check_kind(trainable)
    wrapped = _subclass(trainable) if isinstance(trainable, type) else _wrap(trainable, {})
    is_function = callable(resources) and not hasattr(resources, "bundles")
    setattr(wrapped, _RESOURCES, [resources if is_function else as_placement(resources)])
    return wrapped


def starts_ray_actors(trainable: Any) -> bool:
    """Whether it is one of RLlib's algorithms or Ray Train's trainers."""
    original = original_of(trainable)
    bases = (original if isinstance(original, type) else type(original)).__mro__
    return any(base.__module__.startswith(_ACTOR_PACKAGES) for base in bases)


def check_trainable(trainable: Any) -> None:
    _check_kind(trainable)
    if isinstance(trainable, type):
        return
    try:
        inspect.signature(trainable).bind({})
    except ValueError:  # It has no signature to check.
        pass
    except TypeError as error:
        raise TypeError(
            f"The trainable {name_of(trainable)} must take the config as its one argument "
            f"({error}). Pass other values with tune.with_parameters()."
        ) from None


def name_of(trainable: Any) -> str:
    original = original_of(trainable)
    return str(getattr(original, "__name__", type(original).__name__)).strip("<>")


def package_of(trainable: Any) -> str:
    package = str(getattr(original_of(trainable), "__module__", "")).partition(".")[0]
    return "" if package in ("tuneyard", "ray") else package


def resources_given(trainable: Any) -> Any:
    """What `with_resources` was given, or else what a function gets without it."""
    return getattr(trainable, _RESOURCES, [{"cpu": 1}])[0]


def resources_of(
    trainable: Any,
) -> PlacementGroupFactory | Callable[[Config], PlacementGroupFactory]:
    one_cpu = PlacementGroupFactory([{"CPU": 1}])
    (given,) = getattr(trainable, _RESOURCES, [one_cpu])
    is_class = is_trainable_class(trainable)
    if given is one_cpu and is_class and overrides(trainable, "default_resource_request"):
        given = trainable.default_resource_request
    if isinstance(given, PlacementGroupFactory):
        return given
    return lambda config: as_placement(one_cpu if (asked := given(config)) is None else asked)


def _check_kind(trainable: Any) -> None:
    if isinstance(trainable, Trainable):
        raise TypeError(f"Pass the class {type(trainable).__name__}, not an instance of it.")
    if not callable(trainable) or (
        isinstance(trainable, type) and not is_trainable_class(trainable)
    ):
        raise TypeError(
            f"A trainable is a function of the config or a subclass of tune.Trainable, "
            f"not {trainable!r}."
        )


def original_of(trainable: Any) -> Any:
    """The function that `with_parameters` and `with_resources` were given."""
    while isinstance(trainable, functools.partial):
        trainable = getattr(trainable, "original", trainable.func)
    return trainable


def _wrap(function: Any, keywords: dict[str, Any]) -> Any:
    wrapped: Any = functools.partial(function, **keywords)
    wrapped.__name__ = name_of(function)
    if hasattr(function, _RESOURCES):
        setattr(wrapped, _RESOURCES, getattr(function, _RESOURCES))
    return wrapped


def _subclass(base: type, **methods: Any) -> type:
    return type(base)(base.__name__, (base,), {"__module__": base.__module__, **methods})
