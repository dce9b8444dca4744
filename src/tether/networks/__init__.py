"""Encoders, memory, action distributions, the actor and the critics."""
