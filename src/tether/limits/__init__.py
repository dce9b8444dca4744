"""What a limit is, the ways to enforce one, and the verdict."""
