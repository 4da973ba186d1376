"""What a trial does, the same under every peer."""

import os
import types


def by_value(name):
    """A copy that is pickled whole, as a script's own function is."""
    return types.FunctionType(globals()[name].__code__, {"__name__": "__main__"}, name)


def empty(report, x):
    report({"loss": x**2})


def chatty(report, x):
    for step in range(2000):
        report({"loss": x**2 + step})


def sleepy(report, x):
    import time

    time.sleep(1)
    report({"loss": x**2})


def pytorch(report, x):
    import torch

    network = torch.nn.Sequential(
        torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 1)
    )
    optimizer, inputs = torch.optim.Adam(network.parameters()), torch.randn(128, 64)
    for _ in range(10):
        for _ in range(150):
            optimizer.zero_grad()
            loss = (network(inputs) - x).square().mean()
            loss.backward()
            optimizer.step()
        report({"loss": loss.item()})


def import_pytorch():
    os.environ["OMP_NUM_THREADS"] = "1"
    import torch._dynamo  # noqa: F401  The first optimizer imports this.
