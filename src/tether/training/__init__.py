"""The training loop: a run's plan, state and step, warm starts, and training in several processes."""
