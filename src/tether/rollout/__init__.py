"""Collects experience, and holds it: the rollout record, the replay buffer, and their placement on devices."""
