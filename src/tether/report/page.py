"""Fills in a template, and writes the result as one self-contained HTML file."""

from pathlib import Path
from typing import Any

import jinja2

from tether.errors import TetherError, counted
from tether.report import charts, wording
from tether.storage import outputs
from tether.storage.files import atomic_write, require_writable
from tether.storage.outputs import FileKind


def _page_kind(name: str, eyebrow: str) -> FileKind:
    """Tether recognises its own page by the title, and by the `eyebrow`: the small line above the main heading."""
    pattern = rf'\s*<!doctype html>.*?Tether</title>.*?<p class="eyebrow">{eyebrow}'
    return FileKind(name, pattern.encode())


# Pages that earlier releases wrote must still be recognised, so the templates must keep these words.
_KINDS_BY_TEMPLATE = {
    "report.html": _page_kind("a run's report", eyebrow="Tether report"),
    "comparison.html": _page_kind("a comparison of runs", eyebrow="Tether comparison"),
    "grid.html": _page_kind("a page of eval --vary", eyebrow="Tether · one policy"),
    "search.html": _page_kind("a page of eval --search", eyebrow="Tether · the worst cases"),
}


def destination(template: str, out: Path) -> Path:
    """The absolute path at which to write a page of this template.

    Raises:
        TetherError: If `out` is not the name of an HTML file, cannot be written, or holds any other kind of file.
    """
    if out.suffix.lower() not in (".html", ".htm"):
        raise TetherError(f"{out} will be a web page. End its name in .html.")
    require_writable(out)
    return outputs.destination(out, _KINDS_BY_TEMPLATE[template])


def write(template: str, out: Path, **content: Any) -> None:
    target = destination(template, out)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("tether.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters |= {
        "image": charts.image,
        "constraint_method": wording.constraint_method,
        "cost": wording.cost,
        "counted": counted,
        "duration": wording.duration,
        "number": wording.number,
        "setting": wording.setting,
    }
    html = templates.get_template(template).render(content)
    with atomic_write(target) as scratch:
        # The page shows the names of folders, which need not be valid Unicode.
        scratch.write_text(html, encoding="utf-8", errors="replace")
