"""Every name, argument and flag that has been released still works. Additions are allowed."""

import subprocess
import sys
from pathlib import Path

import public_surface
import pytest

from tuneyard import tune
from tuneyard.cli import app

LISTING = Path(__file__).parent / "stored/surface_0.1.0.txt"


@pytest.mark.parametrize(
    "section",
    [
        "python",
        "commands",
        "tune_controller",
        "tuneyard run, without Ray",
        pytest.param("tuneyard run, with Ray", marks=pytest.mark.ray),
        pytest.param("integrations", marks=pytest.mark.ray),
    ],
)
def test_all_that_was_released_is_still_offered(section, ray_environment):
    check = [*public_surface.launcher(section), public_surface.__file__, "check", LISTING, section]
    done = subprocess.run(check, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def broken(section="python"):
    return "\n".join(public_surface.broken_promises(LISTING, section))


@pytest.mark.parametrize(
    ("owner", "name"),
    [(tune, "loguniform"), (tune.Tuner, "get_results"), (tune.ExperimentAnalysis, "best_config")],
)
def test_a_removed_name_is_noticed(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    assert name in broken()


def test_a_removed_module_is_noticed(monkeypatch):
    monkeypatch.setitem(sys.modules, "tuneyard.tune.schedulers.pbt", None)
    assert "tuneyard.tune.schedulers.pbt" in broken()


def test_a_removed_command_is_noticed(monkeypatch):
    monkeypatch.setattr(app, "registered_commands", app.registered_commands[1:])
    assert "it is gone" in broken("commands")


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda a, b=1, **more: 0, "c is gone"),
        (lambda b, a=1, *, c=2: 0, "a is gone, or has moved"),
        (lambda a, *, b=1, c=2: 0, "fewer positional arguments"),
        (lambda a, b=0, *, c=2: 0, "b has another default"),
        (lambda a, b=1, *, c: 0, "c has another default"),
        (lambda a, b=1, *, c=2, d: 0, "d is new"),
    ],
)
def test_a_signature_that_breaks_a_released_call_is_noticed(function, complaint):
    with pytest.raises(AssertionError, match=complaint):
        public_surface.check_call("(a, b=1, *, c=2)", function)


def test_a_signature_may_grow():
    public_surface.check_call("(a, b=1, *, c=2)", lambda a=0, b=1, c=2, *, d=3, **more: 0)
