"""Trials run the code of the sweep's first day, whatever has happened to it since."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from clusters import cli, run_cli

from tuneyard import tune
from tuneyard.driver.code import snapshot


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (made := tmp_path / "project").mkdir()
    monkeypatch.chdir(made)
    monkeypatch.setenv("HOME", str(tmp_path))
    return made


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def git(*arguments):
    identity = "-c", "user.name=test", "-c", "user.email=test@localhost"
    return subprocess.check_output(["git", *identity, *arguments], text=True)


def scores():
    return [
        r.metrics.get("score") for r in tune.Tuner.restore("~/tuneyard_results/s").get_results()
    ]


def saved(project):
    (archive,) = Path.home().glob("tuneyard_results/s/code-*.zip")
    names = zipfile.ZipFile(archive).namelist()
    files = [Path("/", name) for name in names if Path("/", name).is_relative_to(project)]
    return sorted(str(file.relative_to(project)) for file in files), archive.with_suffix(".txt")


PROGRAM = {
    "train.py": (
        "import pathlib, parts.net\n"
        "here = pathlib.Path(__file__).parent\n"
        "read = [int((here / name).read_text()) for name in ('net.yaml', 'data.txt')]\n"
        "print('score', 1 + parts.net.SIZE + sum(read))\n"
    ),
    "parts/__init__.py": "",
    "parts/net.py": "SIZE = 10",
    "net.yaml": "100",
    "data.txt": "1000",
    "run.sh": '. "$(dirname "$0")/setup.sh"; $PYTHON train.py',
    "setup.sh": f"PYTHON={sys.executable}",
}
EDITS = {"train.py": "print('score=2')", "net.yaml": "200", "data.txt": "2000"}


@pytest.mark.parametrize(
    "command",
    [
        [sys.executable, "train.py"],
        [sys.executable, "-m", "train"],
        ["--fresh", sys.executable, "train.py"],
        ["sh", "run.sh"],
    ],
    ids=["forked", "module", "fresh", "shell"],
)
def test_a_later_trial_has_the_first_days_code_and_settings_and_todays_data(command):
    write(PROGRAM)
    cli("sweep", "--name=s", "--metric=score", "--mode=max", *command)
    write(EDITS | {"run.sh": "exit 1", "setup.sh": "exit 2"})
    Path("parts").rename("renamed")
    tune.Tuner.restore("~/tuneyard_results/s", num_samples=2).fit()
    assert scores() == [1111, 2111]


@pytest.mark.slow
def test_latest_code_takes_a_fix_and_keeps_it():
    write({"train.py": "print('score=1')"})
    cli("sweep", "--name=s", sys.executable, "train.py")
    write({"train.py": "print('score=2')"})
    assert "--latest-code" in run_cli("continue", "s", "--samples=+1")
    run_cli("continue", "s", "--samples=+1", "--latest-code")
    write({"train.py": "print('score=3')"})
    run_cli("continue", "s", "--samples=+1")
    assert scores() == [1, 1, 2, 2]


def test_a_traceback_shows_the_lines_that_ran():
    write({"train.py": "import lib", "lib.py": "raise ValueError('first day')"})
    cli("sweep", "--name=s", sys.executable, "train.py")
    write({"lib.py": "pass  # third day"})
    tune.Tuner.restore("~/tuneyard_results/s", num_samples=2).fit()
    assert "raise ValueError('first day')" in cli("logs", "s", 1)


def test_only_source_is_copied_and_the_commit_diff_and_packages_are_recorded(project):
    write({"train.py": "print('score=1')\n", ".gitignore": "out/\nlocal.yaml", "data.csv": "1"})
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "first")
    others = "out/made.py", "local.yaml", "env/pyvenv.cfg", "env/lib/library.py", "weights.pt"
    write(dict.fromkeys(others, "") | {"new.py": "", "huge.py": "#" * 2_000_000})
    secret = os.urandom(8).hex()  # Not a word, since this checkout's own diff is recorded too.
    write({"train.py": "print('score=2')\n", "data.csv": secret})
    cli("sweep", "--name=s", sys.executable, "train.py")
    names, record = saved(project)
    assert names == ["new.py", "train.py"]
    text = record.read_text()
    assert f"commit {git('rev-parse', 'HEAD')}" in text
    assert "+print('score=2')" in text
    assert f"pytest=={pytest.__version__}" in text
    assert secret not in text
    assert record.stat().st_mode & 0o077 == 0


def test_past_the_limit_the_nearest_files_are_saved_with_a_warning(project, monkeypatch, caplog):
    monkeypatch.setattr(snapshot, "MAX_FILES", 2)
    write({"train.py": "print('score=1')", "a/b/deep.py": "", "a/near.py": ""})
    cli("sweep", "--name=s", sys.executable, "train.py")
    assert saved(project)[0] == ["a/near.py", "train.py"]
    assert "more source code than is saved" in caplog.text


def test_a_changed_package_is_named_and_a_deleted_archive_is_not_passed_over(project):
    write({"train.py": "print('score=1')"})
    cli("sweep", "--name=s", sys.executable, "train.py")
    record = saved(project)[1]
    record.write_text(record.read_text().replace(f"pytest=={pytest.__version__}", "pytest==1.0"))
    record.with_suffix(".zip").unlink()
    output = run_cli("continue", "s", status=1)
    assert f"pytest 1.0 (now {pytest.__version__})" in output
    assert "is gone" in output


@pytest.mark.parametrize(
    "saving", ["open('board.yaml', 'w').write(text)", "open('new', 'w').write(text); move()"]
)
def test_a_file_of_settings_that_trials_write_is_read_as_it_is(saving):
    source = "import os\nmove = lambda: os.replace('new', 'board.yaml')\n"
    source += f"text = open('board.yaml').read() + 'x'\n{saving}"
    write({"train.py": source, "board.yaml": ""})
    cli("sweep", "--name=s", "--samples=3", "--max-concurrent=1", sys.executable, "train.py")
    assert Path("board.yaml").read_text() == "xxx"


def test_a_renamed_file_of_settings_is_still_found():
    write({"train.py": "import os; print(f'score={os.path.isfile(\"a.yaml\"):d}')", "a.yaml": ""})
    cli("sweep", "--name=s", sys.executable, "train.py")
    Path("a.yaml").rename("b.yaml")
    tune.Tuner.restore("~/tuneyard_results/s", num_samples=2).fit()
    assert scores() == [1, 1]


def test_a_moved_shell_script_finds_its_neighbours_and_writes_into_the_project():
    source = (
        'cd "$(dirname "$0")"; . ./setup.sh; cd ..; mkdir -p out; $PYTHON train.py | tee out/log'
    )
    write(
        {"bin/run.sh": source, "bin/setup.sh": PROGRAM["setup.sh"], "train.py": "print('score=1')"}
    )
    cli("sweep", "--name=s", "sh", "bin/run.sh")
    for name in ("bin", "train.py", "out"):
        Path(name).rename(f"old_{name}")
    tune.Tuner.restore("~/tuneyard_results/s", num_samples=2).fit()
    assert scores() == [1, 1]
    assert Path("out/log").read_text() == "score=1\n"
