"""Templates: processes that import libraries once, and fork a process for each attempt."""
