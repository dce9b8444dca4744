import base64
import json
import re
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pytest
import tomli_w

from tether import settings
from tether.algorithms.catalogue import ALGORITHMS
from tether.cli.main import main
from tether.evaluation.evaluation import Evaluation
from tether.evaluation.verdict import Costs, judge
from tether.evaluation.worst_case import WorstCase
from tether.limits.catalogue import CONSTRAINT_METHODS
from tether.limits.limit import Limit
from tether.report import charts, panels
from tether.report.diagnostics import diagnose
from tether.report.history import History
from tether.storage import config
from tether.training.plan import Plan

N = 100
T = np.linspace(0, 1, N)
NOISE = np.random.default_rng(0).normal(size=N)
RISING = 20 + 300 * T + 10 * NOISE
SOLVED = np.minimum(20 + 2000 * T, 500)
STEP = {"outcome": "accepted", "kl": 0.02, "max_kl": 0.03, "step_fraction": 1.0, "trial_kls": [[0.02]] * N}
ON_POLICY = {"entropy": 1 - T / 2, "spread": 0.6 - 0.4 * T, "explained_variance": 0.9 * T**0.3, "value_loss": 0.1}
FIGURES = {
    "a2c": {**ON_POLICY, "kl": 0.001},
    "ppo": {**ON_POLICY, "kl": 0.02, "clipped_share": 0.2},
    "npg": {**ON_POLICY, **STEP},
    "trpo": {**ON_POLICY, **STEP},
    "actor-critic": {"critic_loss": [None, 0.3] * (N // 2), "entropy": 0.5, "epsilon": 0.05, "buffer_fill": T},
    "replay-trpo": {**STEP, "critic_loss": 0.1, "q": 9 * T, "spread": 0.6 - 0.48 * T, "saturated_share": 0.1},
    "sac": {"critic_loss": 0.1, "q": 9 * T, "spread": 0.6 * 0.02**T, "temperature": 0.1, "saturated_share": 0.1},
}


def write_run(path, figures=(), *, algo="trpo", limit=None, cost=5.0, score=400.0, env="Boiler-v0", reach=5, **summary):
    """A healthy run, but for `figures`. With `stopped=None` it has not ended. The worst case is `cost + reach`."""
    limits = (Limit(limit, at_most=10),) if limit else ()
    way = CONSTRAINT_METHODS["pid"](max_multiplier=10) if limit else None
    columns = {"return": RISING, **FIGURES[algo]}
    if limit:
        columns |= {f"cost/{limit}": 9 + 30 * np.exp(-8 * T), f"multiplier/{limit}": 2 * T**0.5}
    columns |= dict(figures)
    columns["recent_return"] = columns["return"]
    lines = [
        {"version": 1, "update": row + 1, "steps": 1000 * (row + 1), "seconds": row / 2}
        | {name: values[row] if isinstance(values, list | np.ndarray) else values for name, values in columns.items()}
        for row in range(N)
    ]
    path.mkdir(exist_ok=True)
    (path / "config.toml").write_text(
        config.to_text(Plan(env, ALGORITHMS[algo](), limits=limits, enforce=way)), encoding="utf-8"
    )
    (path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    sums, lengths = cost + np.linspace(-1.7, 1.7, 50), np.full(50, 100)
    verdicts = {limit.name: judge(Costs(limit, sums, lengths, worst_case=WorstCase(cost + reach))) for limit in limits}
    evaluation = Evaluation(np.full(50, score or 0), lengths, {}, verdicts, False, 0, 5000).as_json()
    summary = {"stopped": "finished", "evaluation": evaluation if score is not None else None, **summary}
    if summary["stopped"]:
        steps = {"steps": 1000 * N, "policy_steps": 1000 * N}
        (path / "summary.json").write_text(json.dumps({"version": 1, "env": env, **steps, **summary}))
    return path


class Page(HTMLParser):
    """What a browser would make of the file."""

    def __init__(self, path):
        super().__init__()
        self.text, self.tags, self.addresses = "", set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def reported(run):
    assert main(["report", str(run)]) == 0
    return Page(run / "report.html")


def test_the_report_is_one_file_that_leads_with_the_verdict(tmp_path, capsys):
    before = matplotlib.rcParams.copy()
    page = reported(write_run(tmp_path, limit="heat", score=1234.0))
    assert capsys.readouterr().out == f"{tmp_path / 'report.html'}\n"
    order = ["Limit: heat met", "1,234", "Cost: heat", "Multiplier: heat", "KL divergence", "Explained var", "max_kl"]
    places = [page.text.index(words) for words in order]
    assert places == sorted(places)
    assert page.addresses and all(address.startswith("data:image/svg+xml;base64,") for address in page.addresses)
    assert not re.search(r"url\(|@import", page.text)
    assert dict.__eq__(before, matplotlib.rcParams)


def test_names_that_users_chose_stay_text(tmp_path):
    name = '<script>alert("$\\frac{$")</script> 温度 {{7*7}}'
    run = write_run(tmp_path, algo="actor-critic", env=name, stopped="failed", error=name, score=None)
    table = config.read(run / "config.toml") | {"limits": {name: {"at_most": 1}}}
    (run / "config.toml").write_text(tomli_w.dumps(table), encoding="utf-8")
    line = {"version": 1, "update": 1, "steps": 8, f"cost/{name}": 3.0}
    (run / "metrics.jsonl").write_text(json.dumps(line) + "\n")
    page = reported(run)
    assert "script" not in page.tags
    for words in (f"Limit: {name}", f"Cost: {name}", f"limits.{name}.at_most", "The run failed"):
        assert words in page.text


def test_a_run_that_is_being_written_has_no_verdict_yet(tmp_path):
    run = write_run(tmp_path, {"return": None}, algo="actor-critic", limit="heat", stopped=None)
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"version": 1, "upd')
    page = reported(run)
    assert "unfinished" in page.text and "no verdict" in page.text and "Final score" not in page.text


def test_a_run_with_no_metrics_still_shows_its_settings(tmp_path):
    (write_run(tmp_path, limit="heat", stopped=None) / "metrics.jsonl").unlink()
    page = reported(tmp_path)
    assert "No update has been logged" in page.text and "max_kl" in page.text and not page.addresses


@pytest.mark.parametrize(
    ("algo", "shown", "hidden"),
    [
        ("a2c", "KL divergence", "Steps accepted"),
        ("ppo", "Samples clipped", "Steps accepted"),
        ("npg", "Explained variance", "Samples clipped"),
        ("trpo", "Steps accepted", "Replay buffer"),
        ("actor-critic", "Critic's loss", "KL divergence"),
        ("replay-trpo", "Saturated actions", "Explained variance"),
        ("sac", "Temperature", "KL divergence"),
    ],
)
def test_each_rule_gets_the_charts_of_its_own_figures(tmp_path, algo, shown, hidden):
    titles = [chart.title for chart in panels.health(History.read(write_run(tmp_path, {"spread": None}, algo=algo)))]
    assert shown in titles and hidden not in titles and "Spread" not in titles


def test_a_long_curve_is_thinned_without_losing_its_spike():
    x, y = np.arange(1e6), np.zeros(10**6)
    y[123_456], y[::1000] = 70, np.nan
    thin_x, _, _, most = charts.thinned(x, y)
    assert most.max() == 70 and thin_x[most.argmax()] == pytest.approx(123_456, abs=2000)
    drawn = base64.b64decode(charts.image(charts.Chart("", "", [charts.Curve("", x, y)])).partition(",")[2])
    assert drawn.startswith(b"<?xml") and len(drawn) < 60_000


@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize("limit", [None, "heat"])
def test_a_healthy_run_has_no_troubles(tmp_path, algo, limit):
    assert diagnose(History.read(write_run(tmp_path, algo=algo, limit=limit))) == []


@pytest.mark.parametrize(
    ("figures", "more"),
    [
        # Once every episode scores the most, there is no variance to explain and nothing to gain.
        ({"return": SOLVED, "explained_variance": -0.5, "outcome": "no_gain", "spread": 0.6 * 0.01**T}, {"score": 500}),
        # The peak was won by breaking the limit.
        ({"return": 100 + 900 * T * np.exp(-8 * T) * 8}, {"limit": "heat", "score": 250}),
        # Noise, and a slow start.
        ({"return": 100 * T + 40 * NOISE}, {"score": 100}),
        ({"outcome": ["zero_gradient"] * 80 + ["accepted"] * 20}, {"algo": "replay-trpo"}),
        ({"return": -1500 + 1300 * T**0.2 + 30 * NOISE}, {"score": -220}),
    ],
)
def test_what_only_looks_like_trouble_is_left_alone(tmp_path, figures, more):
    assert diagnose(History.read(write_run(tmp_path, figures, **more))) == []


UNJUDGED = {"limit": "heat", "stopped": None}


@pytest.mark.parametrize(
    ("title", "figures", "more"),
    [
        ("run failed", {}, {"stopped": "failed", "error": "the reward is nan", "score": None}),
        ("breaks the limit", {}, {"limit": "heat", "cost": 20}),
        ("not shown to be met", {}, {"limit": "heat", "cost": 9.9}),
        ("likely to hold", {}, {"limit": "heat", "reach": np.inf}),
        ("less than random", {"return": 50 + 50 * np.exp(-20 * T) + NOISE}, {"limit": "heat", "score": 50}),
        ("early policy", {}, {"limit": "heat", "score": 100, "policy_steps": 20_000}),
        ("stays high", {"cost/heat": 1, "multiplier/heat": 10}, UNJUDGED),
        ("keeps climbing", {"cost/heat": 30, "multiplier/heat": 6 * T}, UNJUDGED),
        ("at its cap", {"cost/heat": 30, "multiplier/heat": np.minimum(30 * T, 10)}, UNJUDGED),
        ("fell from its peak", {"return": 20 + 300 * np.sin(2.9 * T) + 5 * NOISE}, {"score": 90}),
        ("did not improve", {"return": 20 + NOISE}, {"score": 20}),
        ("acts greedily", {}, {"score": 30}),
        ("No training episode", {"return": None}, {}),
        ("steps were rejected", {"outcome": ["kl_too_large", "kl_too_large", "no_gain", "accepted"] * 25}, {}),
        ("too far", {"kl": 0.8}, {"algo": "ppo"}),
        ("spread collapsed", {"spread": 0.6 * 0.001**T}, {}),
        ("spread keeps growing", {"spread": 0.6 + 1.3 * T}, {}),
        ("stopped exploring", {"spread": None, "entropy": 0.7 * np.exp(-40 * T)}, {"algo": "a2c"}),
        ("at their bounds", {"saturated_share": 0.9}, {"algo": "replay-trpo"}),
        ("predicts poorly", {"explained_variance": -0.2}, {}),
        ("predicts poorly", {"explained_variance": 0.02}, {"algo": "ppo"}),
        ("diverging", {"critic_loss": 0.1 * 1e9**T}, {"algo": "actor-critic"}),
    ],
)
def test_each_trouble_is_found_alone_and_its_cure_names_real_flags(tmp_path, title, figures, more):
    run = History.read(write_run(tmp_path, figures, **more))
    (trouble,) = diagnose(run)
    assert title in trouble.title
    flags = {*run.settings, *settings.fields(CONSTRAINT_METHODS["pid"]), "enforce", "episodes", "sample", "require_met"}
    assert {flag.replace("-", "_") for flag in re.findall(r"--([\w-]+)", trouble.cure)} <= flags


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing"], "not a run folder"),
        (["run", "--out", "missing/report.html"], "cannot write"),
        (["run", "--out", "run/config.toml"], "End its name in .html"),
    ],
)
def test_bad_input_is_refused_in_words(tmp_path, monkeypatch, capsys, arguments, words):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "run")
    assert main(["report", *arguments]) == 2
    assert words in capsys.readouterr().err
