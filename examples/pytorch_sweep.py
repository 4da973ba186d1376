"""Tune a PyTorch classifier with ASHA, saving a checkpoint after each epoch.

    python examples/pytorch_sweep.py [STORAGE_PATH]

If you stop it with Ctrl-C and run it again, it continues from the checkpoints. On a machine with a
GPU, up to four trials share it.
"""

import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

from tuneyard import tune
from tuneyard.tune.schedulers import ASHAScheduler

EPOCHS = 27


def spirals(count, seed):
    """Points on two interlocking spirals, which a linear model cannot tell apart."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 2
    radius = 0.1 + 0.9 * torch.rand(count, generator=generator)
    angle = 8 * radius + torch.pi * labels + 0.2 * torch.randn(count, generator=generator)
    return 3 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), labels


def train(config):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, y, x_val, y_val = (part.to(device) for part in (*spirals(2000, 0), *spirals(500, 1)))
    width = config["width"]
    model = nn.Sequential(
        nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2)
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=config["lr"])

    first_epoch = 0
    if checkpoint := tune.get_checkpoint():  # None unless the trial is being resumed.
        with checkpoint.as_directory() as folder:
            state = torch.load(Path(folder, "state.pt"))
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first_epoch = state["epoch"] + 1

    for epoch in range(first_epoch, EPOCHS):
        for batch in torch.randperm(len(x)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
        accuracy = (model(x_val).argmax(dim=1) == y_val).float().mean()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
        with tempfile.TemporaryDirectory() as folder:
            torch.save(state, Path(folder, "state.pt"))
            tune.report({"accuracy": accuracy}, checkpoint=tune.Checkpoint.from_directory(folder))


storage = Path(sys.argv[1] if sys.argv[1:] else "~/tuneyard_results")
trainable = tune.with_resources(train, {"cpu": 1, "gpu": 0.25 * torch.cuda.is_available()})

if tune.Tuner.can_restore(storage / "spirals"):
    tuner = tune.Tuner.restore(storage / "spirals", trainable)
else:
    tuner = tune.Tuner(
        trainable,
        param_space={"lr": tune.loguniform(1e-3, 1e-1), "width": tune.grid_search([16, 64])},
        tune_config=tune.TuneConfig(
            metric="accuracy",
            mode="max",
            num_samples=8,
            scheduler=ASHAScheduler(max_t=EPOCHS, grace_period=3, reduction_factor=3),
        ),
        run_config=tune.RunConfig(
            name="spirals",
            storage_path=storage,
            checkpoint_config=tune.CheckpointConfig(num_to_keep=1),
        ),
    )

best = tuner.fit().get_best_result()
print(f"Best accuracy {best.metrics['accuracy']:.3f} with {best.config}")
