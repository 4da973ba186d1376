"""The distributions that a search space is made of."""

import inspect
import math
import random
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

from tuneyard.common.errors import check_number


class Domain:
    """A distribution from which one value of a config is drawn."""

    def draw(self, rng: random.Random, config: Any) -> Any:
        raise NotImplementedError

    def sample(self, config: Any = None, size: int = 1, random_state: Any = None) -> Any:
        """One value or, with a `size` above 1, a list of them."""
        rng = random.Random(seed_from(random_state))
        values = [self.draw(rng, config) for _ in range(size)]
        return values[0] if size == 1 else values


@dataclass(frozen=True)
class _Range(Domain):
    """Numbers between two bounds, perhaps on a logarithmic scale or in multiples of `q`."""

    lower: Any
    upper: Any
    log: bool = False
    q: Any = None

    def __post_init__(self) -> None:
        for bound in (self.lower, self.upper):
            if not isinstance(bound, Real) or not math.isfinite(bound):
                raise ValueError(f"A bound must be a finite number, not {bound!r}.")
        if self.lower > self.upper:
            raise ValueError(f"The lower bound {self.lower} is above the upper, {self.upper}.")
        if self.log and self.lower <= 0:
            raise ValueError(
                f"A logarithmic range must start above 0, not at {self.lower}. "
                "Give the bounds themselves, such as 1e-5, and not their exponents."
            )
        if self.q is not None:
            check_number("q", self.q, above=0)
            if not self.multiples():
                raise ValueError(f"No multiple of {self.q} lies in {self.lower} to {self.upper}.")

    def uniform(self) -> Self:
        return replace(self, log=False)

    def loguniform(self) -> Self:
        return replace(self, log=True)

    def quantized(self, q: float) -> Self:
        return replace(self, q=q)

    def multiples(self) -> range:
        """The factors by which `q` lands inside the bounds."""
        first, last = round(self.lower / self.q, 9), round(self.upper / self.q, 9)
        return range(math.ceil(first), math.floor(last) + 1)

    def snap(self, value: float) -> Any:
        """The nearest value that the domain can give."""
        if self.q is None:
            return min(max(value, self.lower), self.upper)
        factors = self.multiples()
        return _times(min(max(round(value / self.q), factors[0]), factors[-1]), self.q)

    def _spread(self, rng: random.Random) -> float:
        if self.log:
            return math.exp(rng.uniform(math.log(self.lower), math.log(self.upper)))
        return rng.uniform(self.lower, self.upper)


class Float(_Range):
    """Floats between two bounds."""

    def draw(self, rng: random.Random, config: Any) -> float:
        return float(self.snap(self._spread(rng)))


class Integer(_Range):
    """Integers between two bounds. The upper is left out, unless there is a `q` above 1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("lower", "upper", "q"):
            if (value := getattr(self, name)) is not None:
                if value != int(value):
                    raise ValueError(f"{name} must be a whole number here, not {value}.")
                object.__setattr__(self, name, int(value))
        if self.q == 1:
            object.__setattr__(self, "q", None)
        if self.q is None and self.lower == self.upper:
            raise ValueError(f"The upper bound is left out, so it must be above {self.lower}.")

    def draw(self, rng: random.Random, config: Any) -> int:
        if self.q is None and self.log:
            return min(int(self.snap(self._spread(rng))), int(self.upper) - 1)
        if self.q is None:
            return rng.randrange(self.lower, self.upper)
        if self.log:
            return int(self.snap(self._spread(rng)))
        return int(_pick(rng, self.multiples()) * self.q)


@dataclass(frozen=True)
class Normal(Domain):
    """Floats from a normal distribution, perhaps rounded to multiples of `q`."""

    mean: float
    sd: float
    q: float | None = None

    def __post_init__(self) -> None:
        check_number("mean", self.mean)
        check_number("sd", self.sd, above=0)
        if self.q is not None:
            check_number("q", self.q, above=0)

    def draw(self, rng: random.Random, config: Any) -> float:
        value = rng.gauss(self.mean, self.sd)
        return value if self.q is None else float(_times(round(value / self.q), self.q))


@dataclass(frozen=True)
class Categorical(Domain):
    """One of a list of values, each as likely as the others."""

    categories: Sequence[Any]

    def draw(self, rng: random.Random, config: Any) -> Any:
        return _pick(rng, self.categories)


@dataclass(frozen=True)
class Function(Domain):
    """Whatever a function of the user's returns."""

    func: Callable[..., Any]

    def draw(self, rng: random.Random, config: Any) -> Any:
        try:
            inspect.signature(self.func).bind()
        except TypeError:
            return self.func(config)
        except ValueError:  # Built in, like random.random.
            return self.func()
        # An optional argument is for the config only in a function written for this purpose.
        wants_config = inspect.isfunction(self.func) and self.func.__code__.co_argcount
        return self.func(config) if wants_config else self.func()


def uniform(lower: float, upper: float) -> Float:
    """A float between the bounds."""
    return Float(lower, upper)


def quniform(lower: float, upper: float, q: float) -> Float:
    """A multiple of `q` between the bounds, both included."""
    return Float(lower, upper, q=q)


def loguniform(lower: float, upper: float, base: float = 10) -> Float:
    """A float whose logarithm is uniform. That is the same distribution in every base."""
    return Float(lower, upper, log=True)


def qloguniform(lower: float, upper: float, q: float, base: float = 10) -> Float:
    """`loguniform`, rounded to a multiple of `q`."""
    return Float(lower, upper, log=True, q=q)


def randint(lower: int, upper: int) -> Integer:
    """An integer from `lower` up to, but not including, `upper`."""
    return Integer(lower, upper)


def qrandint(lower: int, upper: int, q: int = 1) -> Integer:
    """A multiple of `q` between the bounds. `upper` is included unless `q` is 1."""
    return Integer(lower, upper, q=q)


def lograndint(lower: int, upper: int, base: float = 10) -> Integer:
    """`randint` on a logarithmic scale."""
    return Integer(lower, upper, log=True)


def qlograndint(lower: int, upper: int, q: int, base: float = 10) -> Integer:
    """`qrandint` on a logarithmic scale."""
    return Integer(lower, upper, log=True, q=q)


def randn(mean: float = 0.0, sd: float = 1.0) -> Normal:
    """A float from a normal distribution."""
    return Normal(mean, sd)


def qrandn(mean: float, sd: float, q: float) -> Normal:
    """`randn`, rounded to a multiple of `q`."""
    return Normal(mean, sd, q)


def choice(categories: Iterable[Any]) -> Categorical:
    """One of the given values, which may hold further distributions."""
    return Categorical(as_values("choice", categories))


def sample_from(func: Callable[..., Any]) -> Function:
    """What `func(config)` returns. It may read the config's other values, sampled ones too."""
    if not callable(func):
        raise TypeError(f"sample_from takes a function of the config, not {func!r}.")
    return Function(func)


def grid_search(values: Iterable[Any]) -> dict[str, Sequence[Any]]:
    """Each of the values in turn, combined with every value of each other grid."""
    return {"grid_search": as_values("grid_search", values)}


def as_values(name: str, values: Iterable[Any]) -> Sequence[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{name} takes a list of values, not {values!r}.")
    listed = values if isinstance(values, range) else list(values)
    if not listed:
        raise ValueError(f"{name} needs at least one value.")
    return listed


def size_of(values: Sequence[Any]) -> int:
    """As `len`, which overflows on a range of more than 2**63 values."""
    return values.index(values[-1]) + 1 if isinstance(values, range) else len(values)


def _pick(rng: random.Random, values: Sequence[Any]) -> Any:
    return values[rng.randrange(size_of(values))]


def seed_from(random_state: Any) -> int:
    """A seed from a number or a NumPy generator; with None, from NumPy's global one."""
    if random_state is None:
        # If NumPy has not been imported then nobody has seeded it, and we can save the import.
        random_state = sys.modules.get("numpy.random")
        if random_state is None:
            return random.SystemRandom().getrandbits(64)
    if hasattr(random_state, "__index__"):
        return int(random_state)
    if hasattr(random_state, "bytes"):
        return int.from_bytes(random_state.bytes(8))
    raise TypeError(f"random_state must be an int or a NumPy generator, not {random_state!r}.")


def _times(factor: int, q: float) -> float:
    """`3 * 0.2` as 0.6, not 0.6000000000000001."""
    return factor * q if isinstance(q, int) else float(f"{factor * q:.15g}")
