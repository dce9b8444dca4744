"""Checks that find what in an environment would mislead training, or a verdict on whether a limit is kept."""
