"""The exit statuses of the `tether` command. Scripts rely on them, and `tether --help` lists them."""

SUCCESS = 0
FAILED = 1
BAD_INPUT = 2
NOT_MET = 3
# Shells report a process that SIGINT ended as 128 + 2.
INTERRUPTED = 130
