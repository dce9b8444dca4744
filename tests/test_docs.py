"""The manual's and the examples' code runs. Only the step budgets are cut."""

import dataclasses
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import tether
from tether.storage import config

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return [
        code for kind, code in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S) if kind == language
    ]


@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        *(f"docs/{page}.md" for page in ("environments", "limits", "runs", "controllers", "set-points", "plants")),
        *(f"docs/{page}.md" for page in ("guards", "search")),
    ],
)
@pytest.mark.slow
def test_a_pages_python_runs(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    for code in blocks(ROOT / name, "python"):
        exec(re.sub(r"steps=[\d_]+", "steps=1536", code), {"__name__": "example"})
    assert capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_the_tutorial_runs_as_it_is_written(tmp_path):
    """Each command succeeds, and gives the verdicts that the page shows. Only the sweep's budget is cut."""
    page, path = ROOT / "docs/tutorial.md", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shutil.copy(ROOT / "examples/heater.py", tmp_path)
    (tmp_path / "heater.toml").write_text(*blocks(page, "toml"))
    (tmp_path / "main.c").write_text(*blocks(page, "c"))
    steps = [step for text in blocks(page, "console") for step in re.split(r"^\$ ", text, flags=re.M)[1:]]
    assert len(steps) > 6
    for command, shown in (step.replace("\\\n", "").split("\n", 1) for step in steps):
        if command.startswith("tether sweep"):
            command += " --steps 2k --eval-episodes 20"
        printed = subprocess.check_output(
            command, shell=True, cwd=tmp_path, env={**os.environ, "PATH": path}, text=True
        )
        for line in re.findall(r"^(?:\w+: met|comparison: better|no faults|int heater_act|status 0)", shown, re.M):
            assert line in printed, command


@pytest.mark.slow
def test_a_run_feeds_mlflow_and_wandb(tmp_path, monkeypatch):
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    for name, value in (quiet | {f"WANDB_{x}_DIR": str(tmp_path) for x in ("CACHE", "CONFIG", "DATA")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    mlflow, wandb, found = pytest.importorskip("mlflow"), pytest.importorskip("wandb"), [{}, {}]
    for code, names in zip(blocks(ROOT / "docs/reports.md", "python"), found, strict=True):
        exec(re.sub(r"steps=[\d_]+", "steps=1536", code), names)
    wandb.teardown()
    history = mlflow.MlflowClient().get_metric_history(mlflow.last_active_run().info.run_id, "entropy")
    assert sorted((x.step, x.value) for x in history) == [(x["steps"], x["entropy"]) for x in found[0]["run"].metrics]
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(repr(line["entropy"]).encode() in log.read_bytes() for line in found[1]["run"].metrics)


def test_every_train_command_and_settings_file_in_the_manual_is_accepted(monkeypatch):
    from tether.cli import train

    settings = [text for page in PAGES if page.name != "tutorial.md" for text in blocks(page, "toml")]
    plans = [config.to_plan(tomllib.loads(text)) for text in settings]
    monkeypatch.setattr(train, "begin_run", lambda plan, *_: plans.append(plan))
    monkeypatch.setattr(train, "conclude", lambda *_: 0)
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


def test_the_api_page_names_all_that_is_public_and_each_field_of_what_is_returned():
    page = (ROOT / "docs/api.md").read_text()
    assert all(re.search(rf"\b{name}\b", page) for name in tether.__all__ if name != "__version__")
    for kind in tether.Run, tether.Verdict, tether.Study:
        section = page.split(f"## {kind.__name__}\n")[1].split("\n## ")[0]
        assert all(f"`{field.name}`" in section for field in dataclasses.fields(kind))


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)]+)", page.read_text()):
            name, _, anchor = target.partition("#")
            file = page.parent / (name or page.name)
            assert file.exists(), f"{page.name} links to {target}"
            titles = re.findall(r"^#+ (.*)", file.read_text(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles], (page.name, target)
