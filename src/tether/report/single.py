"""The report of one run."""

import os
from pathlib import Path

from tether.report import page, panels
from tether.report.diagnostics import diagnose
from tether.report.history import History

NAME = "report.html"


def report(folder: str | os.PathLike, out: Path | None = None) -> Path:
    run = History.read(folder)
    out = out.expanduser() if out else run.path / NAME
    charts = {"results": panels.results(run), "health": panels.health(run)}
    page.write("report.html", out, run=run, name=run.path.resolve().name, troubles=diagnose(run), **charts)
    return out
