"""A Python script that is forked from a template behaves as under a plain `python`."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support import notes

from tuneyard import tune
from tuneyard.trial import libraries
from tuneyard.trial.command import python

LOOKS_AROUND = """
    import atexit, io, json, multiprocessing, os, signal, sys, threading

    seen = {
        "argv": sys.argv,
        "path": sys.path,
        "main": [__name__, __file__, __package__, __spec__ and __spec__.name],
        "globals": sorted(name for name in globals() if name.startswith("__")),
        "signals": [str(signal.getsignal(n)) for n in (2, signal.SIGTERM, signal.SIGCHLD)],
        "stdin": sys.stdin.read(),
    }

    class Noisy:
        def __del__(self):
            os.write(self.fd, b"deleted")

    def square(x):
        return x * x

    if __name__ == "__main__":
        sys.stdout.reconfigure(encoding="utf-8")
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                seen[method] = pool.map(square, [2])
        log = open("seen", "w")
        print(json.dumps(seen), file=log)
        noisy = Noisy()
        noisy.fd = os.open("deleted", os.O_WRONLY | os.O_CREAT)
        atexit.register(print, "atexit", file=log)
        threading.Timer(0.01, print, ["thread"], {"file": log}).start()
"""


pytestmark = pytest.mark.usefixtures("in_a_project")


def write(name, source):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(textwrap.dedent(source))


@pytest.mark.parametrize("words", [["code/train.py"], ["-m", "code_.train"]])
def test_it_sees_what_it_would_under_python(sweep, words):
    write(words[-1].replace("_.train", "_/train.py"), LOOKS_AROUND)
    command = [sys.executable, *words, "a b"]
    assert python.recognise(command)
    subprocess.run(command, stdin=subprocess.DEVNULL, check=True)
    expected = Path("seen").read_text().splitlines()
    Path("seen").unlink()
    Path("deleted").unlink()
    assert sweep(tune.command(command)).errors == []
    seen, *ending = Path("seen").read_text().splitlines()
    assert json.loads(seen) == json.loads(expected[0])
    assert ending == expected[1:] == ["thread", "atexit"]
    assert Path("deleted").read_text() == "deleted"


def test_it_ends_as_it_would_under_python(sweep):
    endings = {
        "sys.exit()": None,
        "sys.exit(259)": "exited with status 3.",
        "sys.exit('no data')": "exited with status 1: no data",
        "os._exit(4)": "exited with status 4.",
        "1 / 0": "exited with status 1: ZeroDivisionError: division by zero",
        "raise KeyboardInterrupt": "was killed by SIGINT.",
        "input()": "exited with status 1: EOFError: EOF when reading a line",
    }
    write("train.py", "import os, sys\nexec(sys.argv[1])")
    command = tune.command([sys.executable, "train.py", "{code}"])
    results = sweep(command, {"code": tune.grid_search(list(endings))})
    assert [r.error and str(r.error).removeprefix("train.py ") for r in results] == [
        *endings.values()
    ]
    traceback = Path(results[4].path, "output.log").read_text()
    assert re.findall(r'File "(.*)"', traceback) == [os.path.abspath("train.py"), "<string>"]


@pytest.fixture
def counted(library, tmp_path, monkeypatch):
    """Libraries that note each import of theirs."""
    libraries.library_folders.cache_clear()
    paths = [os.environ["PYTHONPATH"], str(tmp_path / "site-packages")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
    for name in ("heavy", "lazy", "picky"):
        source = f"import os\nMODE = os.getenv('MODE')\nprint('{name}', file=open('imports', 'a'))"
        library(name, source)
    return lambda name: notes(tmp_path / "imports").count([name])


@pytest.mark.parametrize("fresh", [False, True])
def test_libraries_are_imported_once_and_own_code_every_time(sweep, counted, fresh):
    write("model.py", "import heavy\nprint('model', file=open('imports', 'a'))")
    source = """
        import os, random, time
        import model
        import lazy

        os.environ["MODE"] = "set"
        import picky

        print(f"x={random.random()} ok={int(picky.MODE == 'set')}")
        time.sleep(1000)
    """
    write("train.py", source)
    command = tune.command([sys.executable, "train.py"], fresh=fresh)
    options = {"max_concurrent_trials": 1, "stop": {"training_iteration": 1}}
    results = sweep(command, num_samples=4, metric="x", mode="min", **options)
    assert len({result.metrics["x"] for result in results if result.metrics["ok"]}) == 4
    imports = [counted(name) for name in ("heavy", "lazy", "picky", "model")]
    # A trial that is stopped has a moment to tell of `lazy`, and on a busy machine may miss it.
    assert imports in ([[4] * 4] if fresh else [[1, lazy, 4, 4] for lazy in (2, 3)])


def test_a_script_that_overlooks_a_signal_and_is_stopped_still_has_its_library_preloaded(
    sweep, counted
):
    source = """
        import ctypes, functools, operator, os, time
        pause = ctypes.CDLL(None).pause
        import lazy

        # No Python runs between these, so the signal that ends the pause does not end the sleep.
        report = functools.partial(os.write, 1, b"x=1\\n")
        list(map(operator.call, [report, pause, functools.partial(time.sleep, 1000)]))
    """
    write("train.py", source)
    options = {"max_concurrent_trials": 1, "stop": {"training_iteration": 1}}
    command = tune.command([sys.executable, "train.py"])
    assert sweep(command, num_samples=4, metric="x", mode="min", **options).errors == []
    assert counted("lazy") in (2, 3)


@pytest.mark.parametrize("fresh", [False, True])
def test_a_script_may_clear_its_environment(sweep, fresh):
    source = """
        import os
        os.environ.clear()
        import tensorboardX
        from tuneyard import tune

        tensorboardX.SummaryWriter("runs").close()
        tune.report({"x": 3, "id": tune.get_context().get_trial_id()})
    """
    write("train.py", source)
    command = tune.command([sys.executable, "train.py"], fresh=fresh)
    (result,) = sweep(command, metric="x", mode="min")
    assert (result.error, result.metrics["id"]) == (None, result.metrics["trial_id"])


def test_a_module_beside_the_script_wins_over_one_that_the_template_has(sweep):
    write("selectors.py", "LOSS = 3")
    write("train.py", "import selectors\nprint('loss', selectors.LOSS)")
    (result,) = sweep(tune.command([sys.executable, "train.py"]), metric="loss", mode="min")
    assert result.metrics["loss"] == 3


def test_the_environments_own_sitecustomize_still_runs(sweep, tmp_path, monkeypatch):
    write("site/sitecustomize.py", "LOSS = 3")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    command = tune.command([sys.executable, "-c", "import sitecustomize as s; print('x', s.LOSS)"])
    assert sweep(command, metric="x", mode="min")[0].metrics["x"] == 3


def test_only_this_python_with_no_options_is_forked(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable))
    write("train.py", "#!/usr/bin/env python3\n")
    Path("train.py").chmod(0o755)
    Path("python").symlink_to(sys.executable)
    for words in ("python train.py", "env python3 -u train.py", "./train.py", "python -m train"):
        assert python.recognise([*words.split(), "-x"]).arguments == ["-x"]
    for words in ("./python train.py", "python -O train.py", "python -c 0", "python gone.py"):
        assert python.recognise(words.split()) is None
