"""Checks that find what in an environment would mislead training or a verdict."""
