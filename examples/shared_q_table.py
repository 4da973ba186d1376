"""Share one Q-table between a learner and its two workers, by running it as a service.

    python examples/shared_q_table.py [STORAGE_PATH]

Each trial does Q-learning on FrozenLake. The learner reserves 0.5 of a GPU, each worker 0.1, and
the service 0.1. The GPU is only declared and NumPy does the work, so this runs on any machine.
"""

import sys

import gymnasium
import numpy

import tuneyard
from tuneyard import tune


class Matrix:
    """The Q-table. It lives in a process of its own, and its methods run one at a time."""

    def __init__(self, states, actions):
        self.values = numpy.zeros((states, actions))

    def learn(self, transitions, rate, discount):
        for state, action, reward, next_state, terminated in reversed(transitions):
            target = reward + (0 if terminated else discount * self.values[next_state].max())
            self.values[state, action] += rate * (target - self.values[state, action])
        return self.values


def shared_matrix(env):
    """Get this trial's Q-table. The first caller creates it, sized for the environment."""
    size = env.observation_space.n, env.action_space.n
    return tuneyard.service(Matrix, "matrix", {"gpu": 0.1}, args=size, scope="trial")


def play(env, values, rng, epsilon):
    """Play one episode, taking a random action with probability `epsilon`."""
    (state, _), transitions, ended = env.reset(seed=int(rng.integers(2**31))), [], False
    while not ended:
        best = numpy.flatnonzero(values[state] == values[state].max())
        action = rng.choice(len(values[state]) if rng.random() < epsilon else best)
        next_state, reward, terminated, truncated, _ = env.step(int(action))
        transitions.append((state, action, reward, next_state, terminated))
        state, ended = next_state, terminated or truncated
    return transitions


def practise(config, episodes, epsilon):
    """Learn from some episodes, and return how often the greedy policy then reaches the goal."""
    env, rng = gymnasium.make("FrozenLake-v1", is_slippery=False), numpy.random.default_rng()
    matrix, transitions = shared_matrix(env), []
    for _ in range(episodes):
        values = matrix.learn(transitions, config["rate"], config["discount"])
        transitions = play(env, values, rng, epsilon)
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
