"""Runs trials on a Slurm cluster. Each job runs one agent, which runs many trials."""
