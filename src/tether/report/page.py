"""Fills a template, and writes it as one HTML file that needs nothing else."""

from pathlib import Path
from typing import Any

import jinja2

from tether.errors import TetherError
from tether.report import charts, wording
from tether.storage.files import replacing, require_writable


def require_place(out: Path) -> None:
    # The suffix also keeps a slip from overwriting a run's own files.
    if out.suffix.lower() not in (".html", ".htm"):
        raise TetherError(f"{out} is to be a web page. End its name in .html.")
    require_writable(out)


def write(template: str, out: Path, **content: Any) -> None:
    require_place(out)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("tether.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    filters = charts.image, wording.number, wording.cost, wording.duration, wording.setting, wording.counted
    templates.filters |= {function.__name__: function for function in filters}
    text = templates.get_template(template).render(content)
    with replacing(out) as scratch:
        # A folder's name need not be valid Unicode.
        scratch.write_text(text, encoding="utf-8", errors="replace")
