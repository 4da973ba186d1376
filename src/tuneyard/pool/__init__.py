"""The daemon that shares one server between teams. It hands out grants, and runs no one's code."""
