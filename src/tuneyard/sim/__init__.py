"""`tuneyard simulate`: replays past jobs through the pool's real policy, on a simulated clock."""
