"""The agent: it runs attempts on one machine, and sees that nothing of them is left."""
