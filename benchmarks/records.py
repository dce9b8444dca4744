"""Where results are kept, what is noted with each, and how they get into the docs."""

import datetime
import importlib.metadata
import json
import os
import platform
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results"


def circumstances():
    def git(*words):
        return subprocess.run(["git", *words], cwd=ROOT, capture_output=True, text=True).stdout.strip()

    versions = {name: importlib.metadata.version(name) for name in ("jax", "gymnasium", "mujoco", "envpool")}
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "date": datetime.date.today().isoformat(),
        "commit": git("rev-parse", "--short", "HEAD") + "-dirty" * bool(git("status", "--porcelain", "src")),
        "versions": {"python": platform.python_version(), **versions},
        "processor": processor[1] if processor else platform.machine(),
        "cores": os.cpu_count(),
    }


def read(name):
    path = RESULTS / f"{name}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def beginning_with(name, *asked):
    """The results whose description begins with these words, in order."""
    found = [result for result in read(name) if tuple(result["asked"][: len(asked)]) == asked]
    return sorted(found, key=lambda result: result["asked"])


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


def provenance(results, with_processor=False):
    """A line for the foot of a table, with the commits at which Tether's results were measured."""
    commits = dict.fromkeys(f"`{result['commit']}`" for result in results if not result.get("peer"))
    processors = dict.fromkeys(result["processor"] for result in results if with_processor)
    on = f", on {' and '.join(processors)}" if processors else ""
    return f"*Measured at {', '.join(commits)}{on}.*" if commits else ""


def publish(name, text, results=(), with_processor=False):
    """Prints a table of these `results`, and puts it between its markers in whichever page has them."""
    text = "\n\n".join(filter(None, [text, provenance(results, with_processor)]))
    print(f"\n{name}\n{text}")
    markers = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    for page in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md")):
        new, count = markers.subn(lambda found: f"{found[1]}{text}\n{found[2]}", page.read_text("utf-8"))
        if count:
            page.write_text(new, "utf-8")
