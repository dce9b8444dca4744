"""`train`, `resume` and `evaluate` as users call them, and the processes that carry them out."""
