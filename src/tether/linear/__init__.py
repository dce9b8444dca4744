"""Finds the weights of a linear control law: by copying a controller, by design on a model, or for a search."""
