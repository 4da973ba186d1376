"""Running an agent on another machine."""
