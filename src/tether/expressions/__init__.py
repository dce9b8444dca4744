"""Parses and evaluates costs that are written as text, and finds the range of their values."""
