"""A run's report shows its verdicts and its curves, and names the problems that the run had and no others."""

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
from tether.evaluation.verdict import Costs, verdict_for
from tether.evaluation.worst_case import WorstCase
from tether.limits.catalogue import CONSTRAINT_METHODS
from tether.limits.limit import Limit
from tether.report import charts, panels
from tether.report.diagnostics import diagnose
from tether.report.history import History
from tether.storage import config
from tether.training.plan import Plan

UPDATES = 100
# The share of the run that has passed at each update. The made-up curves below are functions of it.
TIME = np.linspace(0, 1, UPDATES)
NOISE = np.random.default_rng(0).normal(size=UPDATES)
RISING_RETURN = 20 + 300 * TIME + 10 * NOISE
SOLVED_RETURN = np.minimum(20 + 2000 * TIME, 500)

LINE_SEARCH = {"outcome": "accepted", "kl": 0.02, "max_kl": 0.03, "step_fraction": 1.0, "trial_kls": [[0.02]] * UPDATES}
ON_POLICY = {
    "entropy": 1 - TIME / 2,
    "spread": 0.6 - 0.4 * TIME,
    "explained_variance": 0.9 * TIME**0.3,
    "value_loss": 0.1,
}
OFF_POLICY = {"critic_loss": 0.1, "q": 9 * TIME, "saturated_share": 0.1}
# Each metric is either a constant, or has a value for each update.
HEALTHY_METRICS = {
    "a2c": {**ON_POLICY, "kl": 0.001},
    "ppo": {**ON_POLICY, "kl": 0.02, "clipped_share": 0.2},
    "npg": {**ON_POLICY, **LINE_SEARCH},
    "trpo": {**ON_POLICY, **LINE_SEARCH},
    "actor-critic": {"critic_loss": [None, 0.3] * (UPDATES // 2), "entropy": 0.5, "epsilon": 0.05, "buffer_fill": TIME},
    "replay-trpo": {**OFF_POLICY, **LINE_SEARCH, "spread": 0.6 - 0.48 * TIME},
    "sac": {**OFF_POLICY, "spread": 0.6 * 0.02**TIME, "temperature": 0.1},
    "cma-es": {"step_size": 0.04 * 0.5**TIME, "feasible_share": 0.5},
    "model-gradient": {"gradient_norm": 0.1**TIME},
}


def write_metrics(path, metrics):
    lines = []
    for index in range(UPDATES):
        line = {"version": 1, "update": index + 1, "steps": 1000 * (index + 1), "seconds": index / 2}
        for name, values in metrics.items():
            line[name] = values[index] if isinstance(values, list | np.ndarray) else values
        lines.append(json.dumps(line) + "\n")
    (path / "metrics.jsonl").write_text("".join(lines))


def evaluation_json(score, limits, cost, worst_case):
    """An evaluation of 50 episodes, each with a return of `score` and a cost near `cost`."""
    episode_costs = cost + np.linspace(-1.7, 1.7, 50)
    lengths = np.full(50, 100)
    verdicts = {
        limit.name: verdict_for(Costs(limit, episode_costs, lengths, worst_case=WorstCase(worst_case)))
        for limit in limits
    }
    return Evaluation(np.full(50, score), lengths, {}, verdicts, False, 0, 5000).as_json()


def write_run(
    path, metrics=(), *, algo="trpo", limit=None, cost=5.0, worst_case=None, score=400.0, env="Boiler-v0", **summary
):
    """Write the folder of a run that is healthy apart from the given `metrics` and entries of its `summary`.

    `limit` names a limit of at most 10. With `score=None` the run has no evaluation, and with `stopped=None` it has not
    ended.
    """
    limits = (Limit(limit, at_most=10),) if limit else ()
    constraint_method = CONSTRAINT_METHODS["pid"](max_multiplier=10) if limit else None
    plan = Plan(env, ALGORITHMS[algo](), limits=limits, enforce=constraint_method)
    path.mkdir(exist_ok=True)
    (path / "config.toml").write_text(config.to_text(plan), encoding="utf-8")

    all_metrics = {"return": RISING_RETURN, **HEALTHY_METRICS[algo]}
    if limit:
        all_metrics[f"cost/{limit}"] = 9 + 30 * np.exp(-8 * TIME)
        all_metrics[f"multiplier/{limit}"] = 2 * TIME**0.5
    all_metrics |= dict(metrics)
    all_metrics["recent_return"] = all_metrics["return"]
    write_metrics(path, all_metrics)

    default_summary = {
        "version": 1,
        "env": env,
        "stopped": "finished",
        "steps": 1000 * UPDATES,
        "policy_steps": 1000 * UPDATES,
        "evaluation": None if score is None else evaluation_json(score, limits, cost, worst_case or cost + 5),
    }
    summary = default_summary | summary
    if summary["stopped"]:
        (path / "summary.json").write_text(json.dumps(summary))
    return path


class Page(HTMLParser):
    """The text, the tags and the URLs that a browser would find in an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.text = ""
        self.tags = set()
        self.urls = []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def report_page(run):
    assert main(["report", str(run)]) == 0
    return Page(run / "report.html")


def test_the_report_is_one_file_that_leads_with_the_verdict(tmp_path, capsys):
    matplotlib_settings = matplotlib.rcParams.copy()
    page = report_page(write_run(tmp_path, limit="heat", score=1234.0))
    assert capsys.readouterr().out == f"{tmp_path / 'report.html'}\n"
    order = ["Limit: heat met", "1,234", "Cost: heat", "Multiplier: heat", "KL divergence", "Explained var", "max_kl"]
    positions = [page.text.index(text) for text in order]
    assert positions == sorted(positions)
    assert page.urls and all(url.startswith("data:image/svg+xml;base64,") for url in page.urls)
    assert not re.search(r"url\(|@import", page.text)
    # Comparing as plain dicts does not make matplotlib choose a backend.
    assert dict.__eq__(matplotlib_settings, matplotlib.rcParams)


def test_the_report_has_the_whole_of_the_verdicts_the_comparison_and_the_breaches_in_training(tmp_path, monkeypatch):
    monkeypatch.setattr(charts, "image", lambda chart, large=False: "")
    evaluation = evaluation_json(score=400.0, limits=[Limit("heat", at_most=10)], cost=5.0, worst_case=10)
    evaluation["against"] = {
        "status": "better",
        "message": "Better than the thermostat.",
        "returns": {"status": "better", "message": "400 against 300."},
        "costs": {"heat": {"status": "undecided", "message": "5 against 5.1."}},
        "verdicts": {"heat": {"status": "violated", "message": "The thermostat overheats."}},
    }
    evaluation |= {"cut": 2, "cut_notice": "Two episodes were cut.", "failures": 3, "lost": 4}
    overspent = {"heat": {"episodes": 1200, "broken": 37, "excess": 0.25}}
    page = report_page(write_run(tmp_path, limit="heat", evaluation=evaluation, overspent=overspent))

    page_text = " ".join(page.text.split())
    expected = [
        "trpo, with limits enforced by PID-Lagrangian · seed",
        "Better than the thermostat.",
        "Return: better. 400 against 300.",
        "heat: undecided. 5 against 5.1.",
        "verdict on heat: violated. The thermostat overheats.",
        " ".join(evaluation["verdicts"]["heat"]["message"].split()),
        "In training, 37 of 1,200 episodes went beyond the bound.",
        "was 0.25.",
        "An episode lasted 100 steps",
        "Two episodes were cut.",
        "were replaced: 3. Episodes lost with them: 4.",
    ]
    assert [text for text in expected if text not in page_text] == []


def test_names_that_users_chose_stay_text(tmp_path):
    name = '<script>alert("$\\frac{$")</script> 温度 {{7*7}}'
    run = write_run(tmp_path, algo="actor-critic", env=name, stopped="failed", error=name, score=None)
    table = config.read(run / "config.toml") | {"limits": {name: {"at_most": 1}}}
    (run / "config.toml").write_text(tomli_w.dumps(table), encoding="utf-8")
    line = {"version": 1, "update": 1, "steps": 8, f"cost/{name}": 3.0}
    (run / "metrics.jsonl").write_text(json.dumps(line) + "\n")
    page = report_page(run)
    assert "script" not in page.tags
    for text in (f"Limit: {name}", f"Cost: {name}", f"limits.{name}.at_most", "The run failed"):
        assert text in page.text


def test_a_run_that_is_being_written_has_no_verdict_yet(tmp_path):
    run = write_run(tmp_path, {"return": None}, algo="actor-critic", limit="heat", stopped=None)
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"version": 1, "upd')
    page = report_page(run)
    assert "unfinished" in page.text and "no verdict" in page.text and "Final return" not in page.text


def test_a_run_with_no_metrics_still_shows_its_settings(tmp_path):
    (write_run(tmp_path, limit="heat", stopped=None) / "metrics.jsonl").unlink()
    page = report_page(tmp_path)
    assert "No update has been logged" in page.text and "max_kl" in page.text and not page.urls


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
def test_each_algorithm_gets_the_charts_of_its_own_metrics(tmp_path, algo, shown, hidden):
    run = History.read(write_run(tmp_path, {"spread": None}, algo=algo))
    titles = [chart.title for chart in panels.algorithm_charts(run)]
    assert shown in titles
    assert hidden not in titles
    assert "Action standard deviation" not in titles


def test_a_long_curve_is_downsampled_without_losing_its_spike():
    x = np.arange(1e6)
    y = np.zeros(10**6)
    y[123_456] = 70
    y[::1000] = np.nan
    points = charts.downsample(x, y)
    assert points.high.max() == 70
    assert points.x[points.high.argmax()] == pytest.approx(123_456, abs=2000)

    url = charts.image(charts.Chart("", "", [charts.Curve("", x, y)]))
    svg = base64.b64decode(url.removeprefix("data:image/svg+xml;base64,"))
    assert svg.startswith(b"<?xml")
    assert len(svg) < 60_000


@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize("limit", [None, "heat"])
def test_a_healthy_run_has_no_problems(tmp_path, algo, limit):
    assert diagnose(History.read(write_run(tmp_path, algo=algo, limit=limit))) == []


@pytest.mark.parametrize(
    ("metrics", "options"),
    [
        # Once every episode has the highest possible return, there is no variance to explain and nothing to gain.
        (
            {"return": SOLVED_RETURN, "explained_variance": -0.5, "outcome": "no_gain", "spread": 0.6 * 0.01**TIME},
            {"score": 500},
        ),
        # The peak came from breaking the limit.
        ({"return": 100 + 900 * TIME * np.exp(-8 * TIME) * 8}, {"limit": "heat", "score": 250}),
        # A noisy return, a critic that is still warming up, and a return that rises ever more slowly.
        ({"return": 100 * TIME + 40 * NOISE}, {"score": 100}),
        ({"outcome": ["zero_gradient"] * 80 + ["accepted"] * 20}, {"algo": "replay-trpo"}),
        ({"return": -1500 + 1300 * TIME**0.2 + 30 * NOISE}, {"score": -220}),
    ],
)
def test_what_only_looks_like_a_problem_is_not_reported(tmp_path, metrics, options):
    assert diagnose(History.read(write_run(tmp_path, metrics, **options))) == []


NOT_EVALUATED = {"limit": "heat", "stopped": None}


@pytest.mark.parametrize(
    ("title", "metrics", "options"),
    [
        ("run failed", {}, {"stopped": "failed", "error": "the reward is nan", "score": None}),
        ("breaks the limit", {}, {"limit": "heat", "cost": 20}),
        ("not shown to be met", {}, {"limit": "heat", "cost": 9.9}),
        ("likely to hold", {}, {"limit": "heat", "worst_case": np.inf}),
        ("lower return than random", {"return": 50 + 50 * np.exp(-20 * TIME) + NOISE}, {"limit": "heat", "score": 50}),
        ("early policy", {}, {"limit": "heat", "score": 100, "policy_steps": 20_000}),
        ("stays high", {"cost/heat": 1, "multiplier/heat": 10}, NOT_EVALUATED),
        ("keeps rising", {"cost/heat": 30, "multiplier/heat": 6 * TIME}, NOT_EVALUATED),
        ("at its maximum", {"cost/heat": 30, "multiplier/heat": np.minimum(30 * TIME, 10)}, NOT_EVALUATED),
        ("fell from its peak", {"return": 20 + 300 * np.sin(2.9 * TIME) + 5 * NOISE}, {"score": 90}),
        ("did not improve", {"return": 20 + NOISE}, {"score": 20}),
        ("acts deterministically", {}, {"score": 30}),
        ("No training episode", {"return": None}, {}),
        ("steps were rejected", {"outcome": ["kl_too_large", "kl_too_large", "no_gain", "accepted"] * 25}, {}),
        ("too far", {"kl": 0.8}, {"algo": "ppo"}),
        ("noise collapsed", {"spread": 0.6 * 0.001**TIME}, {}),
        ("noise keeps growing", {"spread": 0.6 + 1.3 * TIME}, {}),
        ("stopped exploring", {"spread": None, "entropy": 0.7 * np.exp(-40 * TIME)}, {"algo": "a2c"}),
        ("at their bounds", {"saturated_share": 0.9}, {"algo": "replay-trpo"}),
        ("predicts poorly", {"explained_variance": -0.2}, {}),
        ("predicts poorly", {"explained_variance": 0.02}, {"algo": "ppo"}),
        ("diverging", {"critic_loss": 0.1 * 1e9**TIME}, {"algo": "actor-critic"}),
    ],
)
def test_each_problem_is_found_alone_and_its_advice_names_real_flags(tmp_path, title, metrics, options):
    run = History.read(write_run(tmp_path, metrics, **options))
    (problem,) = diagnose(run)
    assert title in problem.title
    flags = {*run.settings, *settings.fields(CONSTRAINT_METHODS["pid"]), "enforce", "episodes", "sample", "require_met"}
    advised_flags = {flag.replace("-", "_") for flag in re.findall(r"--([\w-]+)", problem.advice)}
    assert advised_flags <= flags


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "not a run folder"),
        (["run", "--out", "missing/report.html"], "cannot write"),
        (["run", "--out", "run/config.toml"], "End its name in .html"),
    ],
)
def test_bad_input_is_refused_with_a_message(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "run")
    assert main(["report", *arguments]) == 2
    assert message in capsys.readouterr().err
