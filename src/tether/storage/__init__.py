"""Every file format that Tether reads and writes, with its version and its migrations."""
