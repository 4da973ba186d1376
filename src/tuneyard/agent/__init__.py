"""The agent: it runs the processes of trials on one machine, and cleans up after them."""
