"""Older spellings of Ray Tune's API, its other import paths, and `tuneyard run`'s redirect."""
