"""Keep the memory and the disk space of a BOHB sweep within budgets.

    python examples/bounded_bohb.py [STORAGE_PATH]

BOHB pauses many trials at once. Here the paused trials use no memory, and all the checkpoints
together stay under 26 MB, although 36 trials each save 2 MB at a time.
"""

import sys
from pathlib import Path

from tuneyard import tune
from tuneyard.tune.schedulers import HyperBandForBOHB
from tuneyard.tune.search.bohb import TuneBOHB


class Model(tune.Trainable):
    def setup(self, config):
        self.weights = bytes(2_000_000)  # Stands in for a real model.

    def step(self):
        return {"loss": (self.config["x"] - 0.3) ** 2 + 1 / (1 + self.iteration)}

    def save_checkpoint(self, checkpoint_dir):
        Path(checkpoint_dir, "weights").write_bytes(self.weights)

    def load_checkpoint(self, checkpoint_dir):
        self.weights = Path(checkpoint_dir, "weights").read_bytes()


results = tune.Tuner(
    Model,
    param_space={"x": tune.uniform(0, 1)},
    tune_config=tune.TuneConfig(
        metric="loss",
        mode="min",
        num_samples=36,
        scheduler=HyperBandForBOHB(max_t=9),
        search_alg=TuneBOHB(seed=0),
    ),
    run_config=tune.RunConfig(
        storage_path=sys.argv[1] if sys.argv[1:] else None,
        paused_memory=0,  # A paused trial saves a checkpoint, and its process exits.
        # Checkpoints that are no longer needed are deleted to stay under this size.
        checkpoint_config=tune.CheckpointConfig(max_total_size="26MB"),
    ),
).fit()
kept = sum(path.stat().st_size for path in Path(results.experiment_path).glob("*/*/weights"))
print(f"{results.num_terminated} trials left {kept / 1e6:.0f} MB of checkpoints.")
