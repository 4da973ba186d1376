"""Where this process runs its experiments."""

import math
from collections.abc import Callable, Mapping
from functools import partial

from tuneyard.common.errors import check_count, check_number
from tuneyard.engines.base import Engine
from tuneyard.engines.local import LocalEngine

_make_engine: Callable[[], Engine] = LocalEngine


def init(
    *,
    num_cpus: float | None = None,
    num_gpus: int | None = None,
    memory: int | None = None,
    resources: Mapping[str, float] | None = None,
    engine: str = "local",
    preload: bool = True,
    wait_for_memory: bool = True,
) -> None:
    """Set the capacity for later experiments. What is left out is detected; calling is optional.

    `memory` is in bytes, and `resources` declares custom ones. With `preload=False`, every trial
    imports its libraries itself, as a new interpreter would. With `wait_for_memory=False`, memory
    that other programs hold counts as free.
    """
    global _make_engine
    if engine != "local":
        raise ValueError(f'The only engine is "local", not {engine!r}.')
    if num_gpus is not None:
        check_count("num_gpus", num_gpus, 0)
    for name in {"cpu", "gpu", "memory"} & set(map(str.lower, resources or ())):
        raise ValueError(f"Declare {name} with its own argument, not in resources.")
    for name, amount in {"num_cpus": num_cpus, "memory": memory, **(resources or {})}.items():
        if amount is not None and amount != 0:
            check_number(name, amount, above=0)
            if math.isinf(amount):
                raise ValueError(f"{name} must be finite.")
    _make_engine = partial(
        LocalEngine, num_cpus, num_gpus, memory, dict(resources or {}), preload, wait_for_memory
    )


def make_engine() -> Engine:
    return _make_engine()
