"""Recorded learning curves, as tasks on which to compare searches."""

import functools
import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_CONVNEXT = ("epochs", "batch_size", "lr", "momentum", "weight_decay", "label_smoothing")


@dataclass
class Task:
    """Any point of the unit cube is answered with the curve of the nearest recorded config."""

    name: str
    places: np.ndarray
    curves: list[list[float]]

    @classmethod
    def of(cls, name, configs, curves):
        # Ranks put each hyperparameter on the scale on which it was drawn.
        values = np.array(configs, float)
        below, above = values[:, None] > values, values[:, None] >= values
        return cls(name, (below.mean(axis=1) + above.mean(axis=1)) / 2, curves)

    @property
    def names(self):
        return [f"x{index}" for index in range(self.places.shape[1])]

    @property
    def max_t(self):
        return max(map(len, self.curves))

    def curve(self, config):
        distances = ((self.places - [config[name] for name in self.names]) ** 2).sum(axis=1)
        return self.curves[distances.argmin()]

    def rank(self, loss):
        """1 if no recorded config ever gets lower, 2 if one does, and so on."""
        return 1 + int((self._bests < loss).sum())

    @functools.cached_property
    def _bests(self):
        return np.array([np.fmin.reduce(curve) for curve in self.curves])


def read(path: Path):
    """A TaskSet file from DPL, or opda's ConvNeXt results."""
    if path.suffix == ".json":
        records = json.loads(path.read_text())
        configs = [list(record["hp"].values()) for record in records]
        name = path.stem.removeprefix("FixedTextRNNClassification_imdb_")
        return Task.of(name, configs, [record["valid"]["loss"][1:] for record in records])
    records = [json.loads(line) for line in path.read_text().splitlines()]
    configs = [[*map(r.get, _CONVNEXT), r["lr_peak_epoch"] / r["epochs"]] for r in records]
    curves = [
        [1 - epoch["top_1"] for epoch in record["learning_curve"]]
        + [math.nan] * record["nan_train_loss"]
        for record in records
    ]
    return Task.of(path.name.partition("_")[0], configs, curves)


def made_up():
    """For timing only."""
    configs = np.random.default_rng(0).random((1000, 8))
    return Task.of("made up", configs, [x[:4].std() + x[4] / np.arange(1, 51) for x in configs])


def digits(count=300, epochs=50):
    """Train small networks on scikit-learn's digits, so that there is a task with no file."""
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split
    from sklearn.neural_network import MLPClassifier
    from threadpoolctl import threadpool_limits

    images, labels = load_digits(return_X_y=True)
    train, test, known, hidden = train_test_split(images / 16, labels, random_state=0)
    configs, curves = np.random.default_rng(0).random((count, 5)), []
    for width, rate, decay, momentum, batch in configs:
        network = MLPClassifier(
            (round(8 * 16**width),),
            solver="sgd",
            learning_rate_init=10 ** (4 * rate - 4),
            alpha=10 ** (6 * decay - 6),
            momentum=0.99 * momentum,
            batch_size=round(32 * 8**batch),
            random_state=0,
        )
        curves.append([])
        with threadpool_limits(1):
            for _ in range(epochs):
                chances = network.partial_fit(train, known, classes=range(10)).predict_proba(test)
                right = chances[np.arange(len(test)), hidden]
                curves[-1].append(float(-np.log(right + 1e-15).mean()))
    return Task.of("digits", configs, curves)
