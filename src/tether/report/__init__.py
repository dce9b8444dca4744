"""Shows what happened in runs: the report of one, the comparison of several, and the film of an episode."""
