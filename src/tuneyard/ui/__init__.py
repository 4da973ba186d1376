"""What the user sees of a running experiment."""
