"""Small utilities that every layer above the core shares."""
