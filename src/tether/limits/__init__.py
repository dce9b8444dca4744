"""What a limit is, how training estimates each cost, and the constraint methods that enforce limits."""
