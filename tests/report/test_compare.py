import json

import pytest
import tomli_w

from tether.cli.main import main
from tether.report import page
from tether.report.comparison import Comparison


@pytest.fixture
def run(tmp_path):
    """Writes a run whose return climbs evenly to `score`. With no score it has not ended."""

    def write(seed, score, *, status=None, updates=10, pace=1.0, **settings):
        path = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        path.mkdir()
        table = {"version": 1, "env": "Boiler-v0", "algo": "ppo", "seed": seed, **settings}
        (path / "config.toml").write_text(tomli_w.dumps(table | ({"limits": {"heat": 10}} if status else {})))
        lines = (
            {"version": 1, "update": n, "steps": 100 * n, "seconds": pace * n, "recent_return": (score or 0) * n / 10}
            for n in range(1, updates + 1)
        )
        (path / "metrics.jsonl").write_text("".join(json.dumps(line | {"cost/heat": 9}) + "\n" for line in lines))
        if score is not None:
            evaluation = {"mean_return": score, "verdicts": {"heat": {"status": status}} if status else {}}
            summary = {"version": 1, "stopped": "finished", "evaluation": evaluation}
            (path / "summary.json").write_text(json.dumps(summary))
        return str(path)

    return write


def groups_of(*runs):
    return Comparison.of(runs).as_json()["groups"]


def test_settings_that_change_no_result_do_not_split_a_group(run):
    other = {"workers": 3, "checkpoint_seconds": 5.0, "render": True, "device": "gpu", "eval_episodes": 7}
    (group,) = groups_of(run(0, 1.0), run(1, 3.0, **other))
    assert (group["seeds"], group["iqm"], group["settings"]) == (2, 2.0, {})


def test_only_the_settings_that_differ_are_shown(run):
    groups = groups_of(
        run(0, 1.0, gamma=0.9, clip=0.1),
        run(0, 1.0, gamma=0.9, clip=0.2, env_args={"g": 3}),
        run(0, 1.0, gamma=0.9, algo="trpo", max_kl=0.03),
    )
    assert [group["settings"] for group in groups] == [
        {"algo": "ppo", "clip": 0.1, "env_args.g": None},
        {"algo": "ppo", "clip": 0.2, "env_args.g": 3},
        {"algo": "trpo", "clip": None, "env_args.g": None},
    ]


def test_every_seed_is_listed_and_only_enough_seeds_have_an_interval(run):
    scores = [-1000, 1, 2, 3, 4, 5, 6, 9000]
    runs = [run(seed, score) for seed, score in enumerate(scores)]
    (group,) = groups_of(*runs)
    assert [member["score"] for member in group["runs"]] == scores
    assert (group["median"], group["iqm"], group["interval"]) == (3.5, 3.5, [-1000, 9000])
    assert group["confidence"] == pytest.approx(1 - 2 / 2**8)
    (group,) = groups_of(*runs[:5])
    assert group["interval"] is None and "takes 6 seeds" in group["cautions"][0]


@pytest.mark.parametrize(
    "wrapped", [str, lambda text: f"tcp://me:{text}@plant", lambda text: [1, {"a": [text]}], lambda text: text * 200]
)
def test_text_arguments_tell_groups_apart_but_are_never_shown(wrapped, run, tmp_path, tether_command):
    passwords = ["hunter2", "swordfish", "hunter2"]
    runs = [run(seed, 1.0, env_args={"login": wrapped(text)}) for seed, text in enumerate(passwords)]
    groups = groups_of(*runs)
    assert [(group["label"], group["seeds"]) for group in groups] == [
        ("env_args.login=value 1", 2),
        ("env_args.login=value 2", 1),
    ]
    shown = [tether_command("compare", *runs, "--out", tmp_path / "c.html", *flag) for flag in ([], ["--json"])]
    everything = str(shown) + (tmp_path / "c.html").read_text()
    assert "config.toml" in everything and "hunter2" not in everything and "swordfish" not in everything


def test_unfinished_runs_and_repeats_are_not_counted(run):
    first = run(0, 10.0)
    (group,) = groups_of(first, first + "/.", run(0, 10.0), run(1, 20.0), run(2, None))
    assert (group["seeds"], group["iqm"], len(group["runs"])) == (2, 15.0, 4)
    assert "repeats a seed" in group["cautions"][1] and "no final evaluation" in group["cautions"][2]


def test_curves_are_pooled_at_equal_steps_and_at_equal_times(run, monkeypatch, tmp_path):
    runs = [run(0, 100.0), run(1, 300.0, pace=2.0), run(2, None, updates=2)]
    shown = {}
    monkeypatch.setattr(page, "write", lambda *_, **content: shown.update(content))
    Comparison.of(runs).write(tmp_path / "out.html")
    by_steps, by_time = (chart.curves[-1] for chart in shown["charts"])
    assert (by_steps.x[-1], by_steps.y[-1]) == (1000, 200)
    # When the fast run ends at 100, the slow one is half way to 300.
    assert (by_time.x[-1], by_time.y[-1]) == (10, 125)


def test_the_command_prints_scores_and_verdicts_and_writes_the_page(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runs = [run(seed, 10.0 * seed, status=status) for seed, status in enumerate(["met", "met", "violated"])]
    assert main(["compare", *runs, run(0, 77.0, env="<script>$x^$")]) == 0
    out = capsys.readouterr().out
    assert "median of 10 over 3 seeds\n" in out
    assert "heat: 2 met, 0 likely, 0 undecided, 1 violated" in out and "environments differ" in out
    text = (tmp_path / "compare.html").read_text(encoding="utf-8")
    assert "<script>" not in text and "&lt;script&gt;$x^$" in text
    assert "Return, against time" in text and "Cost: heat, against steps" in text


def test_json_is_all_that_goes_to_standard_output(run, tmp_path, capsys):
    assert main(["compare", run(0, None, updates=0), "--json", "--out", str(tmp_path / "c.html")]) == 0
    assert json.loads(capsys.readouterr().out)["groups"][0]["iqm"] is None
