"""The parser of costs that are written as text, and the ranges of their values."""
