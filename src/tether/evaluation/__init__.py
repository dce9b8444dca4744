"""Evaluation: playing episodes with a controller, giving a verdict on each limit, and selecting a checkpoint."""
