"""Stateless array functions and statistics."""
