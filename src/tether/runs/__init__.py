"""Training as users call it, and everything that is stored."""
