"""Measures what a guard prevents and costs, and how soon a search finds a rare breach."""
