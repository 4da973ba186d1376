"""The loop that wires the core to an engine, the journal and the user's policies."""
