"""Turns whatever the user gave into one batch interface."""
