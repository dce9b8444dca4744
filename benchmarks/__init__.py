"""Benchmarks of speed and of scores. They are not part of the installed package."""
