"""The one loop, evaluation, and several devices and processes."""
