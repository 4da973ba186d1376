"""Callbacks by which other libraries report."""
