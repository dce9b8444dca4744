"""Adapters that give each kind of environment (Gymnasium, vector, EnvPool, JAX) the same interface."""
