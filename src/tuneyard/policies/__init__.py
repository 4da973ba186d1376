"""Policies judge trials by their results. They say what they want; the core makes it happen."""
