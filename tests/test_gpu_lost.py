"""A card that falls off the bus: its trials move, and a sweep with none left ends."""

import getpass
import os
import signal
import subprocess
import sys

import msgspec
import pytest
from clusters import POOL_FILE
from fake_gpu import GB
from support import history, load_state, report_with_state, wait_until

import tuneyard
from tuneyard import tune
from tuneyard.agent import lost_cards
from tuneyard.agent.gpu import watcher
from tuneyard.agent.messages import CardsLost
from tuneyard.agent.templates.manager import Templates
from tuneyard.core.resources import CPU, WHOLE, Grant
from tuneyard.driver import engine_choice
from tuneyard.engines.base import Engine
from tuneyard.engines.remote_agents import RemoteAgents


def own_card():
    """Its index on the fake machine, once CUDA has run on it."""
    import torch

    torch.cuda.use(GB)
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid[:8])


def losing(fake, cards, error="GPU_IS_LOST", hangs=False):
    """A trainable of three steps, under which each of these cards is lost in the second."""

    def train(config):
        for step in range(load_state(default=0), 3):
            if (
                (card := own_card()) in cards
                and step == 1
                and not (fake.folder / "mended").exists()
            ):
                fake.lose(card, error)
                if hangs:
                    signal.pause()
            report_with_state({"step": step, "card": own_card()}, step + 1)

    return tune.with_resources(train, {"gpu": 1})


class OneRemoteNode(Engine):
    """An agent in a process of its own, as on Ray and Slurm."""

    def __init__(self, gpus):
        self.gpus, self.agents = gpus, None

    def grants(self):
        return [Grant("node", {CPU: 2 * WHOLE}, {str(n): WHOLE for n in range(self.gpus)})]

    def start(self, program):
        self.agents = RemoteAgents("127.0.0.1", program, preload=True, wait_for_memory=True)
        command = [sys.executable, "-m", "tuneyard.agent.remote.main"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE)
        with self.process.stdin as boot:
            boot.write(msgspec.json.encode(self.agents.register("node", self.gpus)))
        self.early = []

        def has_connected():
            self.early += self.agents.poll(0.01)
            return self.agents.by_node["node"].cards is not None

        wait_until(has_connected)

    def send(self, message):
        self.agents.send(message)

    def poll(self, timeout):
        early, self.early = self.early, []
        return early or self.agents.poll(timeout)

    def close(self):
        agents, self.agents = self.agents, None
        if agents:
            agents.shut_down("node")
            while agents.by_node:
                self.last_words = agents.poll(0.01)
            agents.close()
            self.process.wait()


@pytest.fixture
def remote(monkeypatch):
    def use(gpus):
        engine = OneRemoteNode(gpus)
        monkeypatch.setattr(engine_choice, "LocalEngine", lambda *_, **__: engine)
        return engine

    return use


def check_that_all_finished_on_card(results, card, caplog):
    assert results.num_terminated == len(results)
    assert all(history(result, "step") == [0, 1, 2] for result in results)
    assert all(history(result, "card")[1:] == [card, card] for result in results)
    assert not any(result._trial.num_failures for result in results)
    assert caplog.text.count("gets no more trials") == 1


@pytest.mark.parametrize(
    "how", [{"hangs": True}, {"error": "UNKNOWN"}], ids=["it hangs", "NVML is vague"]
)
def test_trials_move_off_a_lost_card_without_failing(sweep, gpus, caplog, how):
    results = sweep(losing(gpus(2), [0], **how), num_samples=3)
    check_that_all_finished_on_card(results, 1, caplog)


@pytest.mark.slow
def test_a_process_that_is_stuck_on_a_lost_card_holds_up_no_trial(sweep, gpus, caplog, monkeypatch):
    monkeypatch.setattr(Templates, "kill", lambda self, attempts: None)
    monkeypatch.setattr(lost_cards, "STUCK_AFTER", 0)
    check_that_all_finished_on_card(sweep(losing(gpus(2), [0], hangs=True)), 1, caplog)


def test_a_trial_stays_inside_its_mask_when_a_loss_renumbers_the_cards(sweep, gpus, monkeypatch):
    def train(config):
        card = own_card()
        fake.lose(0)
        return {"card": card}

    fake = gpus(3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    results = sweep(tune.with_resources(train, {"gpu": 1}), num_samples=2)
    assert [result.metrics["card"] for result in results] == [1, 1]


@pytest.mark.parametrize("lost", [0, 1], ids=["another's card", "a card of the sweep"])
def test_a_trial_that_is_renumbered_before_it_starts_cuda_restarts(sweep, gpus, monkeypatch, lost):
    def train(config):
        if os.environ["CUDA_VISIBLE_DEVICES"] == "2":
            fake.lose(lost)
            if lost:
                signal.pause()
        return {"card": own_card()}

    fake = gpus(3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,1")
    (result,) = sweep(tune.with_resources(train, {"gpu": 1}))
    assert (result.error, result._trial.attempt) == (None, 2)


@pytest.mark.slow
def test_with_no_card_left_the_sweep_ends_and_can_be_restored(sweep, gpus, folder):
    fake = gpus()
    with pytest.raises(tune.TuneError, match=r"GPU is lost.*has 0 GPU.*Tuner.restore"):
        sweep(losing(fake, [0]), num_samples=2)
    fake.repair(0)
    (fake.folder / "mended").touch()
    results = tune.Tuner.restore(str(folder), losing(fake, [0])).fit()
    assert [history(result, "step") for result in results] == [[0, 1, 2]] * 2


def test_a_sweep_that_needs_no_gpu_goes_on(sweep, gpus, caplog):
    class LosesIt(tune.Stopper):
        def __call__(self, trial_id, result):
            fake.lose(0)
            return "gets no more trials" in caplog.text

        def stop_all(self):
            return False

        def __reduce__(self):
            return tune.Stopper, ()

    def train(config):
        while True:
            tune.report({})

    fake = gpus()
    assert sweep(train, stop=LosesIt()).num_terminated == 1


@pytest.mark.slow
def test_a_trial_restarts_when_a_workers_card_is_lost_and_ends_with_the_last(sweep, gpus, caplog):
    def work():
        fake.lose(own_card())
        own_card()

    fake = gpus(2)
    with pytest.raises(tune.TuneError, match="no other is left"):
        sweep(lambda config: tuneyard.run_workers(work, 1, {"gpu": 1}), num_samples=-1)
    assert caplog.text.count("gets no more trials") == 2
    assert "failed" not in caplog.text


def test_vague_errors_count_only_once_they_last(gpus, monkeypatch):
    fake = gpus(2)
    cards = watcher.CardWatcher(dict(enumerate(fake.uuids)))
    fake.lose(0, "UNKNOWN")
    assert not cards.find_lost()
    monkeypatch.setattr(watcher, "PATIENCE", 0)
    assert cards.find_lost() == {0: "Unknown Error"}
    assert cards.read(1)


def test_a_card_whose_memory_cannot_be_read_is_not_lost(sweep, gpus):
    gpus().break_call("memory info")
    (error,) = sweep(tune.with_resources(lambda config: 1 / 0, {"gpu": 1})).errors
    assert isinstance(error, ZeroDivisionError)


@pytest.mark.slow
def test_a_remote_agent_moves_trials_and_the_next_job_may_have_all_its_cards(
    sweep, gpus, remote, caplog
):
    fake, engine = gpus(2), remote(2)
    check_that_all_finished_on_card(sweep(losing(fake, [1]), num_samples=2), 0, caplog)
    assert CardsLost("node", []) in engine.last_words


@pytest.mark.slow
def test_a_remote_agent_that_finds_its_only_card_lost_ends_the_sweep(sweep, gpus, remote):
    fake, _ = gpus(), remote(1)
    fake.lose(0)
    with pytest.raises(tune.TuneError, match="GPU is lost"):
        sweep(losing(fake, []))


@pytest.mark.ray
def test_ray_offers_another_card_though_the_lost_ones_hold_its_only_cpu(
    script, gpus, ray_environment
):
    source = """
        import fake_gpu

        def train(config):
            import torch

            torch.cuda.use(fake_gpu.GB)
            if (card := int(torch.cuda.get_device_properties(0).uuid[:8])) == 1:
                fake_gpu.write(f"lost-{fake_gpu.machine().cards[1]}", "GPU_IS_LOST")
                torch.cuda.use(fake_gpu.GB)
            return {"card": card}

        trainable = tune.with_resources(train, {"cpu": 1, "gpu": 0.5})
        assert tune.Tuner(trainable, run_config=config()).fit()[0].metrics["card"] == 2
    """
    gpus(3).lose(0)  # One is lost before the sweep, and one during it.
    output = script(source, "tuneyard.init(engine='ray', num_cpus=1, num_gpus=3)").run()
    assert output.count("gets no more trials") == 2


@pytest.mark.slurm
def test_a_job_that_loses_its_only_card_is_replaced_on_another_node(script, slurm, gpus):
    source = """
        import fake_gpu

        def train(config):
            import torch

            if (node := os.environ["SLURMD_NODENAME"]) == "n1":
                fake_gpu.write(f"lost-{fake_gpu.machine().cards[0]}", "GPU_IS_LOST")
            torch.cuda.use(fake_gpu.GB)
            return {"node": node}

        trainable = tune.with_resources(train, {"gpu": 1})
        assert tune.Tuner(trainable, run_config=config()).fit()[0].metrics["node"] == "n2"
    """
    fake = gpus()
    slurm.run("chmod", "-R", "a+w", fake.folder)
    mend = f"[ $SLURMD_NODENAME = n1 ] || rm {fake.folder}/lost-*"  # The nodes share one fake.
    init = f"tuneyard.init(engine=tuneyard.Slurm(gpus=1, setup=[{mend!r}]))"
    assert "stay off n1" in script(source, init).run()


@pytest.mark.slow
def test_a_pool_recalls_a_lost_card_and_grants_it_no_more(sweep, pool, gpus, caplog):
    fake = gpus(2)
    no_borrowing = POOL_FILE.replace("[teams.b]", "borrow_limit = {{ gpu = 0 }}\n[teams.b]")
    pool.start(text=no_borrowing.format(grace="30s", user=getpass.getuser()))
    check_that_all_finished_on_card(sweep(losing(fake, [0]), num_samples=2), 1, caplog)
    assert pool.status().troubles == ["GPU 0 is lost. NVML says: GPU is lost."]
