"""One team borrows another's idle GPU. The owner takes it back, and the borrower loses no work.

    python examples/lending.py

It starts a pool of its own, whose two GPUs are only declared.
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
    environment = os.environ | {"TUNEYARD_POOL": f"{folder}/pool.sock", "TUNEYARD_TEAM": team}
    command = [*TUNEYARD, "job", f"--gpus={gpus}", "--storage-path=.", "--", "sh", "-c", script]
    return subprocess.Popen(command, cwd=folder, env=environment, text=True, **options)


with tempfile.TemporaryDirectory() as folder:
    Path(folder, "pool.toml").write_text(POOL)
    serve = [*TUNEYARD, "pool", "serve", f"{folder}/pool.toml"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE) as daemon:
        try:
            daemon.stdout.readline()
            borrower = job(folder, "vision", 2, TRAINING, stdout=subprocess.PIPE)
            print(borrower.stdout.readline(), end="", flush=True)
            job(folder, "speech", 1, "echo speech has its GPU; touch done").wait()
            print(borrower.communicate()[0], end="")
        finally:
            daemon.terminate()
