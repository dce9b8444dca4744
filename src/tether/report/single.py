"""Writes the report of one run."""

import os
from pathlib import Path

from tether.report import page, panels
from tether.report.diagnostics import diagnose
from tether.report.history import History
from tether.report.responses import responses

NAME = "report.html"


def report(folder: str | os.PathLike, out: Path | None = None) -> Path:
    """Write the report of the run in `folder`, and return its path. By default it is written into that folder."""
    run = History.read(folder)
    out = out.expanduser() if out else run.path / NAME
    page.write(
        "report.html",
        out,
        run=run,
        name=run.path.resolve().name,
        problems=diagnose(run),
        responses=responses(run),
        result_charts=panels.result_charts(run),
        algorithm_charts=panels.algorithm_charts(run),
    )
    return out
