"""Q-learning on FrozenLake. A learner and two workers update one matrix in a shared service.

    python examples/shared_q_table.py [STORAGE_PATH]

The GPU is only declared, to show the shares: 0.5 + 2 x 0.1 + 0.1. The work is done by NumPy.
"""

import sys

import gymnasium
import numpy

import tuneyard
from tuneyard import tune


class Matrix:
    def __init__(self, states, actions):
        self.values = numpy.zeros((states, actions))

    def learn(self, transitions, rate, discount):
        for state, action, reward, after, over in reversed(transitions):
            target = reward + (0 if over else discount * self.values[after].max())
            self.values[state, action] += rate * (target - self.values[state, action])
        return self.values


def join(env):
    """Whoever comes first makes the matrix, in the size that only the environment knows."""
    size = env.observation_space.n, env.action_space.n
    return tuneyard.service(Matrix, "matrix", {"gpu": 0.1}, args=size, scope="trial")


def play(env, values, rng, curiosity):
    (state, _), transitions, ended = env.reset(seed=int(rng.integers(2**31))), [], False
    while not ended:
        best = numpy.flatnonzero(values[state] == values[state].max())
        action = rng.choice(len(values[state]) if rng.random() < curiosity else best)
        after, reward, over, cut_short, _ = env.step(int(action))
        transitions.append((state, action, reward, after, over))
        state, ended = after, over or cut_short
    return transitions


def practise(config, episodes, curiosity):
    env, rng = gymnasium.make("FrozenLake-v1", is_slippery=False), numpy.random.default_rng()
    matrix, transitions = join(env), []
    for _ in range(episodes):
        values = matrix.learn(transitions, config["rate"], config["discount"])
        transitions = play(env, values, rng, curiosity)
    return numpy.mean([play(env, values, rng, 0)[-1][2] for _ in range(20)])


def learner(config):
    for _ in range(4):
        tuneyard.run_workers(practise, 2, {"gpu": 0.1}, args=(config, 150, 0.5))
        tune.report({"success": practise(config, 20, 0.1)})


tuneyard.init(num_gpus=1)
results = tune.Tuner(
    tune.with_resources(learner, {"gpu": 0.5}),
    param_space={"rate": tune.grid_search([0.0, 0.5]), "discount": tune.grid_search([0.9, 0.99])},
    tune_config=tune.TuneConfig(metric="success", mode="max"),
    run_config=tune.RunConfig(storage_path=sys.argv[1] if sys.argv[1:] else None),
).fit()
untrained = max(result.metrics["success"] for result in results if not result.config["rate"])
best = results.get_best_result().metrics["success"]
print(f"Reaches the goal in {best:.0%} of episodes, and in {untrained:.0%} without learning.")
