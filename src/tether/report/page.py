"""Fills a template, and writes it as one HTML file that needs nothing else."""

from pathlib import Path
from typing import Any

import jinja2

from tether.errors import TetherError
from tether.report import charts, wording
from tether.storage import outputs
from tether.storage.files import atomic_write, require_writable
from tether.storage.outputs import FileKind


def _kind(name: str, heading: str) -> FileKind:
    """A page is recognised by its title, and by the words that stand above its heading."""
    pattern = rf'\s*<!doctype html>.*?Tether</title>.*?<p class="eyebrow">{heading}'
    return FileKind(name, pattern.encode())


_KINDS = {
    "report.html": _kind("a run's report", "Tether report"),
    "comparison.html": _kind("a comparison of runs", "Tether comparison"),
    "grid.html": _kind("a page of eval --vary", "Tether · one policy"),
}


def destination(template: str, out: Path) -> Path:
    """Where a page of this template is to be written. Refuses a path that it may not take."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise TetherError(f"{out} is to be a web page. End its name in .html.")
    require_writable(out)
    return outputs.destination(out, _KINDS[template])


def write(template: str, out: Path, **content: Any) -> None:
    target = destination(template, out)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("tether.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    filters = charts.image, wording.number, wording.cost, wording.duration, wording.setting, wording.counted
    templates.filters |= {function.__name__: function for function in filters}
    text = templates.get_template(template).render(content)
    with atomic_write(target) as scratch:
        # A folder's name need not be valid Unicode.
        scratch.write_text(text, encoding="utf-8", errors="replace")
