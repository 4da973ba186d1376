"""All that is particular to an operating system.

Every module here imports on any system, so that results can be read anywhere. Calls that only
Linux has are looked up when they are made, and `requirements.check` guards the way to them.
"""
