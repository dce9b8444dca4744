"""Compares ModelGradient with nonlinear model predictive control (MPC), on plants from the literature."""
