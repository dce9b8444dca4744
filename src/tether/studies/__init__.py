"""Many ordinary runs that answer one question: sweeps, and the search for settings."""
