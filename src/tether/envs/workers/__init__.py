"""Worker processes, which step environments in parallel."""
