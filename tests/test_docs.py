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

    plans = [config.to_plan(tomllib.loads(text)) for page in PAGES for text in blocks(page, "toml")]
    monkeypatch.setattr(train, "begin", lambda plan, *_: plans.append(plan))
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


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
