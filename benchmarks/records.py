"""Where results are kept, what is noted with each, and how they get into the docs."""

import ast
import datetime
import functools
import hashlib
import importlib.metadata
import json
import os
import platform
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results"
# What can change a result: all that trains and judges, and the tasks. The rest only shows or ships what they made.
_SHOWING = "cli", "exporting", "report"
_TASKS = "plants.py", "workshop.py", "tasks.py", "hazards.py"
_STALE = "from earlier source"


def source_of(root):
    """A digest of that code, which comments, docstrings and layout do not change."""
    package, digest = root / "src" / "tether", hashlib.sha256()
    files = [file for file in package.rglob("*.py") if file.relative_to(package).parts[0] not in _SHOWING]
    for file in [*sorted(files, key=Path.as_posix), *(root / "benchmarks" / name for name in _TASKS)]:
        tree = ast.parse(file.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
                node.body[0] = ast.Pass()
                node.body[:] = node.body[1:] or node.body
        digest.update(ast.unparse(tree).encode())
    return digest.hexdigest()[:12]


@functools.cache
def _source():
    return source_of(ROOT)


def is_stale(result):
    """Made by other code than today's. A peer's result is not made by ours."""
    return not result.get("peer") and result.get("source") != _source()


def circumstances():
    def git(*words):
        return subprocess.run(["git", *words], cwd=ROOT, capture_output=True, text=True).stdout.strip()

    versions = {name: importlib.metadata.version(name) for name in ("jax", "gymnasium", "mujoco", "envpool")}
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "date": datetime.date.today().isoformat(),
        "commit": git("rev-parse", "--short", "HEAD") + "-dirty" * bool(git("status", "--porcelain", "src")),
        "source": source_of(ROOT),
        "versions": {"python": platform.python_version(), **versions},
        "processor": processor[1] if processor else platform.machine(),
        "cores": os.cpu_count(),
    }


def read(name):
    path = RESULTS / f"{name}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def append(name, result):
    with (RESULTS / f"{name}.jsonl").open("a") as file:
        file.write(json.dumps(result) + "\n")


def drop(name, unwanted):
    kept = [json.dumps(result) + "\n" for result in read(name) if not unwanted(result)]
    (RESULTS / f"{name}.jsonl").write_text("".join(kept))


def table(header, rows):
    if not rows:
        return "No result is stored."
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def provenance(results):
    """A line for the foot of a table."""
    stale = [result for result in results if is_stale(result)]
    commits = ", ".join(f"`{commit}`" for commit in dict.fromkeys(result["commit"] for result in stale))
    share = "All" if len(stale) == len(results) else f"{len(stale)} of {len(results)}"
    return f"*{share} {_STALE}: {commits}.*" if stale else ""


def publish(name, text, results=()):
    """Prints a table of these `results`, and puts it between its markers in whichever page has them."""
    print(f"\n{name}\n{_with_foot(text, results)}")
    _rewrite(name, lambda _: _with_foot(text, results))


def mark_stale():
    """Renews the foot of each table that is only written as it is measured."""
    tables = {name: read(name) for name in ("adopted", "exchanges", "race", "shipping")}
    for name, key in ("speed", "group"), ("studies", "name"):
        tables |= {f"{name}: {result[key]}": [result] for result in read(name)}
    foot = rf"\*.* {_STALE}: .*\*"
    for name, results in tables.items():
        _rewrite(name, lambda text, results=results: _with_foot(re.sub(foot, "", text).rstrip(), results))


def _with_foot(text, results):
    return "\n\n".join(filter(None, [text, provenance(results)]))


def _rewrite(name, change):
    for page in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md")):
        pattern = rf"(<!-- {name} -->\n)(.*?)(<!-- end -->)"
        new, count = re.subn(
            pattern, lambda found: f"{found[1]}{change(found[2])}\n{found[3]}", page.read_text("utf-8"), flags=re.S
        )
        if count:
            page.write_text(new, "utf-8")
