"""Older spellings of Ray Tune's API, and its other import paths. Nothing else knows of them."""
