"""Giving each forked trial the random numbers that it would get in a fresh process.

A fork copies every random generator that the template's imports have made. So those that were
seeded from the system's entropy are seeded again in each child, and the others are left alone.
Where that cannot imitate a fresh process, the library must not be preloaded.
"""

import contextlib
import gc
import os
import pickle
import random
import sys
from collections.abc import Iterable, Iterator
from numbers import Integral
from types import ModuleType
from typing import Any

_MIN_ENTROPY_BYTES = 4
"""A shorter random number could equal a seed that someone chose."""

_MIN_DRAWN_SEED = 2**16
"""Shorter seeds are taken to be a person's choice."""

_MIN_RANDOM_TORCH_SEED = 2**48
"""PyTorch does not record where a seed came from. Its own have 64 bits, and people's are short."""


class Generators:
    """The random generators that a template's imports have made or seeded."""

    def __init__(self) -> None:
        self.can_reseed = True
        """False once an import has done something that `reseed` cannot reproduce."""
        self._entropy: set[int] = set()
        self._unseeded_python: dict[int, random.Random] = {}
        self._unseeded_numpy: list[Any] = []
        self._chosen_seeds: list[Any] = []
        """Those of the current import that did not come from the system's entropy."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Note the generators that the imports in this block make or seed."""
        module_count, entropy_count = len(sys.modules), len(self._entropy)
        before, self._chosen_seeds = _global_states(), []
        with self._recording_seeds():
            yield
        has_drawn = _global_states() != before
        # A seeded global generator would reach even the trials that never import the library.
        if numpy := sys.modules.get("numpy.random"):
            self.can_reseed &= numpy.get_bit_generator().seed_seq is not None
            if has_drawn or len(self._entropy) > entropy_count:
                self._find_unseeded_numpy(numpy)
        # A seed that was drawn from a global generator would be the same in every trial.
        self.can_reseed &= not (has_drawn and any(map(_looks_drawn, self._chosen_seeds)))
        if torch := sys.modules.get("torch"):
            self.can_reseed &= _is_unseeded(torch.default_generator)
            new_modules = list(sys.modules.items())[module_count:]
            self.can_reseed &= not any(map(_is_unseeded, _torch_generators(torch, new_modules)))

    def reseed(self) -> None:
        """Call this in the child. Python itself reseeds the global generator of `random`."""
        for generator in self._unseeded_python.values():
            random.Random.seed(generator)
        for source in self._unseeded_numpy:
            source.__init__()  # In place, since each Generator points into its BitGenerator.
        if numpy := sys.modules.get("numpy.random"):
            numpy.seed()
        if torch := sys.modules.get("torch"):
            torch.default_generator.seed()

    @contextlib.contextmanager
    def _recording_seeds(self) -> Iterator[None]:
        urandom = random._urandom  # type: ignore[attr-defined]
        seed_global, seed, setstate = random.seed, random.Random.seed, random.Random.setstate

        def recording_urandom(size: int) -> bytes:
            """NumPy and `secrets` get their entropy here."""
            entropy: bytes = urandom(size)
            # A library that imports this function by name keeps it, and calls it in trials too.
            if size >= _MIN_ENTROPY_BYTES and os.urandom is recording_urandom:
                self._entropy |= {int.from_bytes(entropy, "big"), int.from_bytes(entropy, "little")}
            return entropy

        def recording_seed_global(a: Any = None, version: int = 2) -> None:
            seed_global(a, version)
            self.can_reseed &= a is None

        def recording_seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            seed(generator, a, version)
            if a is None or self._is_entropy(a):
                self._unseeded_python[id(generator)] = generator
            else:
                self._unseeded_python.pop(id(generator), None)
                self._chosen_seeds.append(a)

        def recording_setstate(generator: random.Random, state: Any) -> None:
            setstate(generator, state)
            self._unseeded_python.pop(id(generator), None)

        with (
            _replaced(random, "_urandom", recording_urandom),
            _replaced(os, "urandom", recording_urandom),
            _replaced(random, "seed", recording_seed_global),
            _replaced(random.Random, "seed", recording_seed),
            _replaced(random.Random, "setstate", recording_setstate),
        ):
            yield

    def _find_unseeded_numpy(self, numpy: Any) -> None:
        kinds = (numpy.BitGenerator, numpy.SeedSequence)
        # Objects from earlier imports are not listed, because the template has frozen them.
        found = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
        # A BitGenerator replaces its own SeedSequence, and the global one is reseeded anyway.
        skipped = {id(each.seed_seq) for each in found if isinstance(each, numpy.BitGenerator)}
        skipped.add(id(numpy.get_bit_generator()))
        for source in found:
            sequence = getattr(source, "seed_seq", source)
            if id(source) in skipped:
                continue
            if self._is_entropy(seed := getattr(sequence, "entropy", None)):
                self._unseeded_numpy.append(source)
            else:
                self._chosen_seeds.append(seed)

    def _is_entropy(self, seed: Any) -> bool:
        seed = int.from_bytes(seed) if isinstance(seed, bytes) else seed
        return isinstance(seed, int) and seed in self._entropy


def _global_states() -> tuple[object, bytes | None]:
    """NumPy's is None until something has been drawn from it, whether or not it is imported."""
    numpy_state = None
    if numpy := sys.modules.get("numpy.random"):
        source = numpy.get_bit_generator()
        state, fresh = (
            pickle.dumps(each.state) for each in (source, type(source)(source.seed_seq))
        )
        numpy_state = None if state == fresh else state
    return random.getstate(), numpy_state


def _looks_drawn(seed: Any) -> bool:
    return isinstance(seed, float) or (isinstance(seed, Integral) and int(seed) >= _MIN_DRAWN_SEED)


def _is_unseeded(torch_generator: Any) -> bool:
    return bool(torch_generator.initial_seed() >= _MIN_RANDOM_TORCH_SEED)


def _torch_generators(torch: Any, modules: Iterable[tuple[str, ModuleType]]) -> Iterator[Any]:
    """The private generators among these modules' globals. The garbage collector lists none."""
    for name, module in modules:
        if name.partition(".")[0] != "torch" and issubclass(type(module), ModuleType):
            # Not `vars`, which would make a lazily loaded module load.
            for value in object.__getattribute__(module, "__dict__").values():
                if type(value) is torch.Generator and value is not torch.default_generator:
                    yield value


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
