"""Short trials and a preemption on a throwaway Slurm cluster, beside submitit."""

import os
import subprocess
import time
from pathlib import Path

from benchmarks.harness import can_run, measure, median, paired, ratio, verdict

TRIALS = 100
STEPS = 240
"""A minute's worth. Slurm kills on a 30 s tick, which a shorter job could simply outrun."""


def slurm(options):
    if not can_run("slurm-sandbox"):
        print("Slurm: skipped, since scripts/slurm-sandbox needs root and Slurm's packages.")
        return
    peers = {"tuneyard": short_on_tuneyard, "submitit": short_on_submitit}
    runs = paired(
        options.rounds,
        {name: lambda f=f: measure(f, under="slurm-sandbox") for name, f in peers.items()},
    )
    times = ratio(runs["submitit"], runs["tuneyard"])
    print(f"{TRIALS} trials of 0.1 s on Slurm:", *(f"{n} {median(runs[n]):.1f} s" for n in runs))
    print(f"  {times:.1f} times as soon", verdict(times >= 5, 5))
    for name in peers:
        run = measure(preempted, under="slurm-sandbox", peer=name)
        print(f"  {name}, preempted after 8 steps with 5 s of grace: lost {run['lost']} steps")


def short(x):
    time.sleep(0.1)
    return x * x


def short_on_tuneyard(folder):
    import tuneyard
    from tuneyard import tune

    tuneyard.init(engine=tuneyard.Slurm(cpus=4, max_jobs=2))
    began = time.perf_counter()
    results = tune.Tuner(
        lambda config: short(config["x"]),
        param_space={"x": tune.grid_search(list(range(TRIALS)))},
        run_config=tune.RunConfig(storage_path=folder, verbose=0),
    ).fit()
    assert results.num_terminated == TRIALS
    return {"seconds": time.perf_counter() - began}


def short_on_submitit(folder):
    import submitit

    executor = submitit.SlurmExecutor(folder)
    executor.update_parameters(cpus_per_task=1, time=5, array_parallelism=8)
    began = time.perf_counter()
    assert [job.result() for job in executor.map_array(short, range(TRIALS))][3] == 9
    return {"seconds": time.perf_counter() - began}


class Training:
    """Saves only when it is asked to, in each library's own way."""

    step = 0

    def advance(self, log):
        time.sleep(0.25)
        self.step += 1
        with open(log, "a") as file:
            print(self.step, os.getpid(), file=file)

    def __call__(self, log):
        while self.step < STEPS:
            self.advance(log)

    def checkpoint(self, log):
        import submitit

        return submitit.helpers.DelayedSubmission(self, log)


def preempted(folder, peer):
    from concurrent.futures import ThreadPoolExecutor

    log = Path(folder, "steps")
    log.touch()
    with ThreadPoolExecutor() as pool:
        run = pool.submit(
            {"tuneyard": _train_on_tuneyard, "submitit": _train_on_submitit}[peer], folder, log
        )
        while len(log.read_text().splitlines()) < 8 and not run.done():
            time.sleep(0.05)
        # Every CPU of the cluster. With --exclusive it would be over its QOS's limit on GPUs.
        rival = ["sbatch", "--ntasks=8", f"--output={os.devnull}", "--wrap=true"]
        subprocess.run(rival, check=True)
        run.result()
    steps, processes = zip(*map(str.split, log.read_text().splitlines()), strict=True)
    assert int(steps[-1]) == STEPS
    assert len(set(processes)) > 1, "It was never preempted."
    return {"lost": len(steps) - STEPS}


def _train_on_submitit(folder, log):
    import submitit

    executor = submitit.SlurmExecutor(folder)
    executor.update_parameters(qos="scavenger", time=5)
    executor.submit(Training(), log).result()


def _train_on_tuneyard(folder, log):
    import tuneyard
    from tuneyard import tune

    def train(config):
        training, checkpoint = Training(), tune.get_checkpoint()
        training.step = checkpoint.to_dict()["step"] if checkpoint else 0
        while training.step < STEPS:
            training.advance(log)
            wanted = tuneyard.should_checkpoint()
            tune.report(
                {}, checkpoint=tune.Checkpoint.from_dict(vars(training)) if wanted else None
            )

    tuneyard.init(
        engine=tuneyard.Slurm(max_jobs=0, scavenger_qos="scavenger", max_scavenger_jobs=1)
    )
    assert tune.Tuner(train, run_config=tune.RunConfig(storage_path=folder)).fit().num_terminated
