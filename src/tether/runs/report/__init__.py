"""Shows what happened in runs: the report of one, and the comparison of several."""
