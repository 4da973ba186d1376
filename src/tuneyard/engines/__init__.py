"""Engines get resources from a machine, a pool or a cluster, and carry messages to its agents."""
