"""The settings, state and functions that several algorithms share."""
