"""Runs the `tether` command as `python -m tether`."""

from tether.cli.main import main

raise SystemExit(main())
