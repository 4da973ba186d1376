"""Ray Core as an engine."""
