"""A run's plan, its state and its step, and the processes that share it."""
