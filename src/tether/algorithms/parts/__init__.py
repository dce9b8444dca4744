"""What several rules share: settings, state and plain functions."""
