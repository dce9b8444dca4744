"""One file per update rule, and the parts that rules share."""
