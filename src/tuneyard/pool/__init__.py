"""The daemon that shares one server between teams. It grants resources, and runs no user code."""
