"""Real clusters on this machine, each in a process of its own."""

import json
import os
import secrets
import signal
import subprocess
import sys
from pathlib import Path

from fake_gpu import is_alive
from support import MARK, wait_until

_RAY_TOKEN = secrets.token_hex()
_RAY_CLUSTER = """
import json, sys
from ray.cluster_utils import Cluster

cluster, nodes = Cluster(), []
try:
    for line in sys.stdin:
        order = json.loads(line)
        if isinstance(order, int):
            cluster.remove_node(nodes[order], allow_graceful=False)
        else:
            order |= {"include_dashboard": False, "object_store_memory": 10**8}
            nodes.append(cluster.add_node(**order))
        print("done", cluster.address, nodes[-1].node_id, flush=True)
finally:
    cluster.shutdown()
"""


def ray_environment(home):
    """Keeps Ray from calling out, as scripts/loopback-only explains."""
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _RAY_TOKEN,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


class RayCluster:
    def __init__(self, home, *nodes):
        self._process = subprocess.Popen(
            [sys.executable, "-c", _RAY_CLUSTER],
            env=os.environ
            | ray_environment(home)
            | {"PYTHONPATH": str(Path(__file__).parent), MARK: ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for node in nodes:
            self.add(node)
        self.init = f"tuneyard.init(engine='ray', address={self.address!r})"

    def add(self, node):
        return self._order(node)

    def kill(self, index):
        self._order(index)

    def _order(self, order):
        print(json.dumps(order), file=self._process.stdin, flush=True)
        _, self.address, node_id = next(
            line for line in self._process.stdout if line.startswith("done")
        ).split()
        return node_id

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.communicate()


class Slurm:
    """The cluster of scripts/slurm-sandbox: two nodes, each with 4 CPUs and 2 fake GPUs."""

    def run(self, *command):
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def jobs(self, *options):
        return self.run("squeue", "--noheader", "--format=%i", *options).split()

    def rival(self):
        return self.run(
            "sbatch", "--parsable", "--gres=gpu:1", "--output=/dev/null", "--wrap=sleep 600"
        ).strip()

    def set_grace(self, seconds):
        self.run("sacctmgr", "-i", "modify", "qos", "scavenger", "set", f"GraceTime={seconds}")

    def stop_controller(self):
        pid = int(Path(os.environ["SANDBOX_DIR"], "slurmctld.pid").read_text())
        os.kill(pid, signal.SIGTERM)
        wait_until(lambda: not is_alive(pid))

    def start_controller(self):
        subprocess.run(["/usr/sbin/slurmctld"], env=os.environ | {MARK: ""}, check=True)

    def clear(self):
        self.run("scancel", "--user=root")
        wait_until(lambda: not self.jobs())
