"""All that is particular to an operating system."""
