"""Train each trial on two data-parallel PyTorch workers, while ASHA stops the bad trials early.

    python examples/data_parallel.py [STORAGE_PATH]

Two CPUs are enough. There is no need to set max_concurrent_trials: when there is room for only one
trial's workers, the other trials wait their turn.
"""

import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import tuneyard
from tuneyard import tune
from tuneyard.tune.schedulers import ASHAScheduler


def work(config):
    """Runs in each worker. tuneyard has already set RANK, WORLD_SIZE and the master's address."""
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)  # So that each rank generates different training data.
    inputs = torch.rand(256, 2) * 4 - 2
    targets = inputs[:, :1] * inputs[:, 1:]
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])
    done = 0
    if checkpoint := tune.get_checkpoint():
        done, weights, moments = torch.load(Path(checkpoint.path, "state.pt"))
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    parallel = nn.parallel.DistributedDataParallel(model)
    for epoch in range(done + 1, 9):
        for _ in range(40):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(parallel(inputs), targets)
            loss.backward()
            optimizer.step()
        total = loss.detach()
        dist.all_reduce(total)
        metrics = {"loss": total / dist.get_world_size()}
        if rank != 0:  # Every rank must report each step, but only rank 0 needs to save.
            tune.report(metrics)
            continue
        with tempfile.TemporaryDirectory() as folder:
            torch.save((epoch, model.state_dict(), optimizer.state_dict()), f"{folder}/state.pt")
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))
    dist.destroy_process_group()


def train(config):
    """The trial itself only starts the workers, and waits for them."""
    tuneyard.run_workers(work, num_workers=2, resources={"cpu": 1}, args=(config,))


results = tune.Tuner(
    train,
    param_space={"lr": tune.grid_search([3e-2, 1e-2, 1e-3, 1e-4])},
    tune_config=tune.TuneConfig(
        metric="loss", mode="min", scheduler=ASHAScheduler(max_t=8, reduction_factor=2)
    ),
    run_config=tune.RunConfig(storage_path=sys.argv[1] if sys.argv[1:] else None),
).fit()
stopped = sum(result.metrics["training_iteration"] < 8 for result in results)
print(f"Best loss {results.get_best_result().metrics['loss']:.4f}; {stopped} stopped early.")
