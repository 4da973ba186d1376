"""On a real NVIDIA card, with a CUDA build of PyTorch: pytest -m gpu."""

import importlib.util
import subprocess
import sys

import pytest
from support import Barrier, history, load_state, report_with_state, story

import tuneyard
from tuneyard import tune
from tuneyard.agent.gpu import nvml

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.fixture(autouse=True)
def card(isolated):
    if not nvml.discover(None):
        pytest.skip("NVML finds no GPU")
    check = "import torch; assert torch.cuda.is_available()"
    if subprocess.run([sys.executable, "-c", check], capture_output=True).returncode:
        pytest.skip("needs a CUDA build of PyTorch")
    tuneyard.init(num_cpus=2, num_gpus=1)


def train(config):
    """Each step holds a fraction of the card, and checks that it has kept its contents."""
    import torch

    total = torch.cuda.get_device_properties(0).total_memory
    token = torch.tensor([42], device="cuda")
    for step in range(load_state(default=0), len(config["fractions"])):
        block = torch.ones(int(config["fractions"][step] * total), dtype=torch.uint8, device="cuda")
        del block
        share = tune.get_context().get_trial_resources().required_resources["GPU"]
        report_with_state({"share": share, "step": step, "token": token}, step + 1)


def test_auto_measures_the_peak(sweep):
    (result,) = sweep(tune.with_resources(train, {"gpu": "auto"}), {"fractions": [0.2, 0.2]})
    assert 0.2 < result.metrics["share"] < 0.4


def test_the_allocator_is_capped_at_the_share(sweep):
    (error,) = sweep(tune.with_resources(train, {"gpu": 0.25}), {"fractions": [0.3]}).errors
    assert "out of memory" in str(error)


def test_out_of_memory_is_retried_with_more(sweep):
    results = sweep(tune.with_resources(train, {"gpu": "auto"}), {"fractions": [0.05, 0.05, 0.4]})
    assert results.num_terminated == 1
    assert history(results[0], "step") == [0, 1, 2]
    assert len(set(history(results[0], "pid"))) > 1


def test_a_paused_trial_is_suspended_and_gets_its_memory_back(sweep, folder, caplog):
    if importlib.util.find_spec("cuda") is None:
        pytest.skip("needs the cuda extra")
    space = {"fractions": [0.02, 0.02]}
    options = {"num_samples": 2, "scheduler": Barrier(), "paused_memory": "16GB"}
    results = sweep(tune.with_resources(train, {"gpu": 1}), space, **options)
    if "driver 570" in caplog.text:
        pytest.skip("needs NVIDIA driver 570")
    assert sum(reason.startswith("suspended") for *_, reason in story(folder)) == 2
    assert all(history(result, "token") == [42, 42] for result in results)
    assert all(len(set(history(result, "pid"))) == 1 for result in results)
