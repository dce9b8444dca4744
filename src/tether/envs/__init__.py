"""Adapts every kind of environment to one interface: a batch of parallel environments that can be stepped."""
