"""Plain data that all layers share: trials, checkpoints, settings and status."""
