"""The `tether` command. Each subcommand has a file of its name, and the other files parse arguments or print."""
