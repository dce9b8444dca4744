"""Reads and writes logs of a plant."""
