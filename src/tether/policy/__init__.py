"""The networks, and the one definition of what a deployed controller computes."""
