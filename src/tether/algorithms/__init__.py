"""The contract of an update rule, the rules, and their parts."""
