"""An agent on its own, driven by messages."""

import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import note, notes, wait_until

from tuneyard import tune
from tuneyard.agent.agent import Agent
from tuneyard.agent.messages import Examine, Examined, FromProcess, Launch, ProcessExited, ToProcess
from tuneyard.agent.monitor import Machine
from tuneyard.core.resources import WHOLE, Share
from tuneyard.model.trial import Progress
from tuneyard.trial.messages import Assignment, Continue, Exit, SetShare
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


def on_a_new_thread(function, *arguments):
    """The thread has ended when this returns, and blocked all signals while it lived."""

    def run():
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        return function(*arguments)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def test_an_agent_works_when_each_call_comes_from_a_thread_that_then_ends(harness, gpus):
    def train(config):
        import torch

        torch.cuda.use(10**9)
        tune.report({"blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, ()))})

    def wait_for(kind, count):
        def poll():
            driver.received += on_a_new_thread(driver.agent.poll, 0.01)
            return [message for message in driver.received if isinstance(message, kind)][
                count - 1 :
            ]

        return wait_until(poll)[0]

    def examine(action, count):
        def handle_and_linger():
            driver.agent.handle(Examine(0, 1, action))
            wait_until((fake.folder / "stalled").exists)

        fake.break_call("stall")  # So that the helper process outlives the thread that starts it.
        on_a_new_thread(handle_and_linger)
        (fake.folder / "stall").unlink()
        examined = wait_for(Examined, count)
        (fake.folder / "stalled").unlink()
        return examined.footprint

    fake = gpus()
    (card,) = fake.uuids
    driver = on_a_new_thread(lambda: harness(train, cards={card: card}))
    on_a_new_thread(driver.launch, 0, {card: WHOLE})
    assert wait_for(FromProcess, 1).message.metrics["blocked"] == []
    assert examine("measure", 1).can_suspend
    assert examine("suspend", 2).suspended
    assert not examine("restore", 3).suspended
    on_a_new_thread(driver.agent.handle, ToProcess(0, 1, Continue()))
    assert wait_for(ProcessExited, 1).failure is None
