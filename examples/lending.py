"""Lend an idle GPU to another team, and take it back without losing that team's work.

    python examples/lending.py

This starts a pool with two teams and two GPUs. The GPUs are only declared, so it runs on any
machine. The vision team's job uses both. When the speech team asks for its own GPU, that job is
frozen, and it continues once the speech team's job has ended.
"""

import getpass
import os
import subprocess
import sys
import tempfile
from pathlib import Path

TUNEYARD = [sys.executable, "-m", "tuneyard"]
POOL = f"""
socket = "pool.sock"
cpus = 4
gpus = 2

[teams.vision]
users = ["{getpass.getuser()}"]
quota = {{ gpu = 1 }}

[teams.speech]
users = ["{getpass.getuser()}"]
quota = {{ gpu = 1 }}
"""
TRAINING = """
echo "vision trains on both GPUs"
until [ -e done ]; do sleep 0.1; done
echo "vision goes on where it was"
"""


def job(folder, team, gpus, script, **options):
    """Start a shell script with `tuneyard job`, as a member of the given team."""
    environment = os.environ | {"TUNEYARD_POOL": f"{folder}/pool.sock", "TUNEYARD_TEAM": team}
    command = [*TUNEYARD, "job", f"--gpus={gpus}", "--storage-path=.", "--", "sh", "-c", script]
    return subprocess.Popen(command, cwd=folder, env=environment, text=True, **options)


with tempfile.TemporaryDirectory() as folder:
    Path(folder, "pool.toml").write_text(POOL)
    serve = [*TUNEYARD, "pool", "serve", f"{folder}/pool.toml"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE) as daemon:
        try:
            daemon.stdout.readline()  # The daemon prints a line when it is ready.
            borrower = job(folder, "vision", 2, TRAINING, stdout=subprocess.PIPE)
            print(borrower.stdout.readline(), end="", flush=True)
            job(folder, "speech", 1, "echo speech has its GPU; touch done").wait()
            print(borrower.communicate()[0], end="")
        finally:
            daemon.terminate()
