"""Which libraries a template imports ahead of its trials, and which it leaves to them."""

import os

import pytest
from support import notes

import tuneyard
from tuneyard import tune
from tuneyard.agent.templates import manager


def importers(sweep, before=lambda config: None):
    """For each of three trials in turn, whether it had to import `probe` itself."""

    def train(config):
        before(config)
        import probe

        return {"own": os.getpid() == probe.PID, "saw": getattr(probe, "SAW", None)}

    results = sweep(train, {"n": tune.grid_search(["a", "b", "c"])}, max_concurrent_trials=1)
    assert not results.errors
    return [result.metrics["own"] for result in results], [r.metrics["saw"] for r in results]


def test_the_template_learns_which_libraries_trials_import(sweep, library):
    library("probe", "import os; PID = os.getpid(); os.environ['SET_ON_IMPORT'] = '1'")
    assert importers(sweep)[0] == [True, False, False]


def test_trials_that_start_together_wait_for_the_first_ones_imports(
    sweep, library, tmp_path, monkeypatch
):
    monkeypatch.setattr(manager, "_IMPORT_GAP", 60)
    tuneyard.init(num_cpus=4)
    log = tmp_path / "imports"
    # It ends only once two processes are in it: the first trial, and the template.
    at_once = f"note({str(log)!r}, 1); wait_until(lambda: len(notes(Path({str(log)!r}))) > 1)"
    library("probe", f"from support import Path, note, notes, wait_until; {at_once}")

    def train(config):
        import probe  # noqa: F401

    assert not sweep(train, num_samples=4).errors
    assert len(notes(log)) == 2


def test_preloading_can_be_turned_off(sweep, library):
    library("probe", "import os; PID = os.getpid()")
    tuneyard.init(num_cpus=1, preload=False)
    assert importers(sweep)[0] == [True] * 3


def test_a_library_sees_the_variables_that_a_trial_sets_before_importing_it(sweep, library):
    library("probe", "import os; PID = os.getpid(); SAW = os.environ.get('BACKEND')")
    assert importers(sweep, lambda config: os.environ.update(BACKEND=config["n"]))[1] == [*"abc"]


@pytest.mark.parametrize(
    ("name", "warns"), [("BACKEND", True), ("GOTO_NUM_THREADS", True), ("UNREAD", False)]
)
def test_a_variable_that_comes_too_late_for_a_preloaded_library_is_named(
    sweep, library, caplog, name, warns
):
    library("probe", "import os; PID = os.getpid(); SAW = os.environ.get('BACKEND')")
    importers(sweep, lambda config: config["n"] == "c" and os.environ.update({name: "7"}))
    assert (f"sets {name} and then imports probe" in caplog.text) is warns


def test_a_variable_that_is_set_after_the_import_is_not_too_late(sweep, library, caplog):
    def train(config):
        import probe  # noqa: F401

        os.environ["BACKEND"] = "late"

    library("probe", "import os; os.environ.get('BACKEND')")
    assert not sweep(train, num_samples=3, max_concurrent_trials=1).errors
    assert "BACKEND" not in caplog.text


@pytest.mark.parametrize(
    "misdeed",
    [
        "threading.Thread(target=threading.Event().wait, daemon=True).start()",
        "CHILD = subprocess.Popen(['sleep', '1000'])",
        "os.getsid(0) == PID or os.abort()",
    ],
)
@pytest.mark.slow
def test_a_library_that_a_template_cannot_hold_is_left_to_the_trials(sweep, library, misdeed):
    library("probe", f"import os, subprocess, threading; PID = os.getpid(); {misdeed}")
    assert importers(sweep)[0] == [True] * 3
