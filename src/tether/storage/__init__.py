"""Every file format, with its version and migrations."""
