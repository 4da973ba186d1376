"""An agent on its own, driven by messages."""

import pickle
import signal

import pytest
from support import note, notes, wait_until

from tuneyard.agent.agent import Agent
from tuneyard.agent.messages import Launch, ProcessExited, ToProcess
from tuneyard.agent.monitor import Machine
from tuneyard.core.resources import Share
from tuneyard.model.trial import Progress
from tuneyard.trial.messages import Assignment, Exit, SetShare
from tuneyard.trial.program import Program, launch_setting, write_payload


class Harness:
    """Plays the driver's part."""

    def __init__(self, folder, trainable, libraries=(), cards=None):
        write_payload(trainable, "the trainable", folder / "payload")
        program = Program(payload=str(folder / "payload"), libraries=libraries, **launch_setting())
        self.agent = Agent(program, Machine("local", 10**9, cards or {}), preload=True)
        self.folder, self.received = folder, []

    def launch(self, trial, gpus=None):
        config = pickle.dumps({"n": trial})
        assignment = Assignment(
            "id", "name", 1, str(self.folder), config, None, Progress(), False, SetShare([], {})
        )
        self.agent.handle(Launch(trial, 1, Share("local", {}, gpus or {}), assignment))

    def wait_for(self, kind, count=1):
        def enough():
            self.received += self.agent.poll(0.01)
            found = [message for message in self.received if isinstance(message, kind)]
            return found if len(found) >= count else None

        return wait_until(enough)


@pytest.fixture
def harness(tmp_path):
    made = []
    yield lambda *args, **kwargs: made.append(Harness(tmp_path, *args, **kwargs)) or made[-1]
    for each in made:
        each.agent.close()


def test_an_attempt_that_is_stopped_before_its_fork_never_runs(harness, library, tmp_path):
    library(
        "slow", f"import os, support\nsupport.wait_until(lambda: os.path.exists('{tmp_path}/go'))"
    )
    driver = harness(lambda config: note(tmp_path / "ran", config["n"]), ["slow"])
    driver.launch(0)
    driver.launch(1)
    driver.agent.handle(ToProcess(0, 1, Exit(), kill_after=0))
    assert [exited.trial for exited in driver.wait_for(ProcessExited)] == [0]
    (tmp_path / "go").touch()
    assert [exited.trial for exited in driver.wait_for(ProcessExited, 2)] == [0, 1]
    assert notes(tmp_path / "ran") == [["1"]]


def test_closing_ends_a_template_in_a_slow_import_even_under_nohup(library, tmp_path):
    library("slow", "import time; time.sleep(1000)")
    driver = Harness(tmp_path, print, ["slow"])
    handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        driver.launch(0)
    finally:
        signal.signal(signal.SIGHUP, handler)
    driver.agent.close()
