"""The manual's and the examples' code runs. Only the step budgets are cut."""

import re
import runpy
import shlex
import tomllib
from pathlib import Path

import pytest

from tether.storage import config

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return [
        code for kind, code in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S) if kind == language
    ]


@pytest.mark.parametrize(
    "name", ["README.md", "docs/environments.md", "docs/limits.md", "docs/runs.md", "docs/controllers.md"]
)
def test_a_pages_python_runs(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for code in blocks(ROOT / name, "python"):
        exec(re.sub(r"steps=[\d_]+", "steps=1536", code), {"__name__": "example"})
    assert capsys.readouterr().out


def test_every_train_command_and_settings_file_in_the_manual_is_accepted(monkeypatch):
    from tether.cli import train

    plans = [config.to_plan(tomllib.loads(text)) for page in PAGES for text in blocks(page, "toml")]
    monkeypatch.setattr(train, "begin", lambda plan, *_: plans.append(plan))
    monkeypatch.setattr(train, "conclude", lambda run: 0)
    monkeypatch.chdir(ROOT)
    for line in (line for page in PAGES for text in blocks(page, "") for line in text.splitlines()):
        if line.startswith("tether train "):
            train.main(shlex.split(line, comments=True)[2:])
    assert len(plans) > 10
    for plan in plans:
        plan.environment().close()


@pytest.mark.slow
def test_the_stock_example_learns_to_match_the_reorder_rule(capsys):
    runpy.run_path(ROOT / "examples/stock.py")["main"](30_000)
    rule, learned = map(float, re.findall(r": (\S+)\n", capsys.readouterr().out))
    assert learned > 0.95 * rule > 100


def test_the_settings_page_is_what_the_code_declares():
    assert runpy.run_path(ROOT / "docs/write_settings.py")["page"]() == (ROOT / "docs/settings.md").read_text()


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
