"""Reads logs of a plant's past operation as steps to learn from, and writes recorded steps as logs."""
