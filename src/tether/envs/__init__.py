"""Turns whatever the user gave into one contract: batches to step, and a collector of rollouts."""
