"""Slurm as an engine: agents are submitted as jobs, and many trials pack inside each."""
