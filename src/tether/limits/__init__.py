"""What a limit is, how a cost stands against it in training, and the ways to enforce it."""
