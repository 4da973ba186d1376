"""A forked trial draws the random numbers that it would draw in a fresh process."""

import os

import pytest


def draws_of_four_trials(sweep):
    def train(config):
        import probe

        return {"draws": probe.draw(), "preloaded": os.getpid() != probe.PID}

    results = sweep(train, num_samples=4, max_concurrent_trials=1)
    assert not results.errors
    draws = zip(*(result.metrics["draws"] for result in results), strict=True)
    return [len(set(values)) for values in draws], results[3].metrics["preloaded"]


def test_a_librarys_generators_differ_between_trials_unless_they_were_seeded(sweep, library):
    library(
        "probe",
        """
        import copy, os, random, secrets
        from numpy.random import Generator, Philox, RandomState, SeedSequence, default_rng
        PID = os.getpid()

        class Subclass(random.Random):
            pass

        def seeded_later(generator):
            generator.seed(3)
            return generator

        UNSEEDED = [
            *(random.Random(), Subclass(), random.Random(secrets.randbits(64))),
            *(default_rng(), RandomState(), Generator(Philox()), default_rng().spawn(1)[0]),
            *(random.Random(os.urandom(16)), default_rng(int.from_bytes(os.urandom(8), "little"))),
        ]
        SEEDED = [
            *(random.Random(0), seeded_later(random.Random()), copy.deepcopy(random.Random(1))),
            *(default_rng(0), default_rng(2**127 + 1), RandomState(0), seeded_later(RandomState())),
        ]
        ROOT = SeedSequence()

        def draw():
            made_now = [default_rng(ROOT.spawn(1)[0]), UNSEEDED[3].spawn(1)[0]]
            return [generator.random() for generator in (*made_now, *UNSEEDED, *SEEDED)]
        """,
    )
    assert draws_of_four_trials(sweep) == ([4] * 11 + [1] * 7, True)


def test_a_library_that_only_draws_a_number_on_import_is_still_preloaded(sweep, library):
    source = "import os, random; PID = os.getpid(); FIRST_ID = random.getrandbits(24)"
    library("probe", f"{source}; draw = lambda: [random.random()]")
    assert draws_of_four_trials(sweep) == ([4], True)


@pytest.mark.parametrize(
    ("on_import", "draw", "distinct"),
    [
        ("import random; random.seed(0)", "random.random()", 1),
        ("import numpy; numpy.random.seed(0)", "numpy.random.rand()", 1),
        ("import torch; torch.manual_seed(0)", "torch.rand(1)", 1),
        ("import torch; OWN = torch.Generator(); OWN.seed()", "torch.rand(1, generator=OWN)", 4),
        ("import random; OWN = random.Random(random.getrandbits(64))", "OWN.random()", 4),
        ("import numpy.random as r; OWN = r.default_rng(r.randint(2**31))", "OWN.random()", 4),
    ],
)
@pytest.mark.slow
def test_a_library_whose_randomness_a_fork_would_change_is_not_preloaded(
    sweep, library, on_import, draw, distinct
):
    library("probe", f"import os; PID = os.getpid(); {on_import}; draw = lambda: [{draw}]")
    assert draws_of_four_trials(sweep) == ([distinct], False)
