"""Small things that every layer above the core shares."""
