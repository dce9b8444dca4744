"""`tether compare` groups runs that differ only by their seed, and shows what each group scored."""

import json

import pytest
import tomli_w

from tether.cli.main import main
from tether.report import page
from tether.report.comparison import Comparison


@pytest.fixture
def write_run(tmp_path):
    """A function that writes the folder of a run whose return rises evenly to `score`.

    With `score=None` the run has not ended. With a `status` it has a limit named heat, whose verdict has that status.
    """

    def write(seed, score, *, status=None, updates=10, seconds_per_update=1.0, **settings):
        path = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        path.mkdir()
        table = {"version": 1, "env": "Boiler-v0", "algo": "ppo", "seed": seed, **settings}
        if status:
            table["limits"] = {"heat": 10}
        (path / "config.toml").write_text(tomli_w.dumps(table))

        lines = [
            {
                "version": 1,
                "update": update,
                "steps": 100 * update,
                "seconds": seconds_per_update * update,
                "recent_return": (score or 0) * update / 10,
                "cost/heat": 9,
            }
            for update in range(1, updates + 1)
        ]
        (path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))

        if score is not None:
            verdicts = {"heat": {"status": status}} if status else {}
            summary = {"version": 1, "stopped": "finished", "evaluation": {"mean_return": score, "verdicts": verdicts}}
            (path / "summary.json").write_text(json.dumps(summary))
        return str(path)

    return write


def groups_of(*runs):
    return Comparison.of(runs).as_json()["groups"]


def test_settings_that_change_no_result_do_not_split_a_group(write_run):
    other = {"workers": 3, "checkpoint_seconds": 5.0, "render": True, "device": "gpu", "eval_episodes": 7}
    (group,) = groups_of(write_run(0, 1.0), write_run(1, 3.0, **other))
    assert (group["seeds"], group["iqm"], group["settings"]) == (2, 2.0, {})


def test_only_the_settings_that_differ_are_shown(write_run):
    groups = groups_of(
        write_run(0, 1.0, gamma=0.9, clip=0.1),
        write_run(0, 1.0, gamma=0.9, clip=0.2, env_args={"g": 3}),
        write_run(0, 1.0, gamma=0.9, algo="trpo", max_kl=0.03),
    )
    assert [group["settings"] for group in groups] == [
        {"algo": "ppo", "clip": 0.1, "env_args.g": None},
        {"algo": "ppo", "clip": 0.2, "env_args.g": 3},
        {"algo": "trpo", "clip": None, "env_args.g": None},
    ]


def test_every_seed_is_listed_and_only_enough_seeds_have_an_interval(write_run):
    scores = [-1000, 1, 2, 3, 4, 5, 6, 9000]
    runs = [write_run(seed, score) for seed, score in enumerate(scores)]
    (group,) = groups_of(*runs)
    assert [member["score"] for member in group["runs"]] == scores
    assert (group["median"], group["iqm"], group["interval"]) == (3.5, 3.5, [-1000, 9000])
    assert group["confidence"] == pytest.approx(1 - 2 / 2**8)
    (group,) = groups_of(*runs[:5])
    assert group["interval"] is None and "takes 6 seeds" in group["cautions"][0]


@pytest.mark.parametrize(
    "argument_with",
    [str, lambda text: f"tcp://me:{text}@plant", lambda text: [1, {"a": [text]}], lambda text: text * 200],
)
def test_text_arguments_tell_groups_apart_but_are_never_shown(argument_with, write_run, tmp_path, tether_command):
    passwords = ["hunter2", "swordfish", "hunter2"]
    runs = [write_run(seed, 1.0, env_args={"login": argument_with(text)}) for seed, text in enumerate(passwords)]
    groups = groups_of(*runs)
    assert [(group["label"], group["seeds"]) for group in groups] == [
        ("env_args.login=value 1", 2),
        ("env_args.login=value 2", 1),
    ]
    outputs = [tether_command("compare", *runs, "--out", tmp_path / "c.html", *flag) for flag in ([], ["--json"])]
    everything = str(outputs) + (tmp_path / "c.html").read_text()
    assert "config.toml" in everything and "hunter2" not in everything and "swordfish" not in everything


def test_unfinished_runs_and_repeats_are_not_counted(write_run):
    first = write_run(0, 10.0)
    (group,) = groups_of(first, first + "/.", write_run(0, 10.0), write_run(1, 20.0), write_run(2, None))
    assert (group["seeds"], group["iqm"], len(group["runs"])) == (2, 15.0, 4)
    assert "repeats a seed" in group["cautions"][1] and "no final evaluation" in group["cautions"][2]


def test_curves_are_pooled_at_equal_steps_and_at_equal_times(write_run, monkeypatch, tmp_path):
    runs = [write_run(0, 100.0), write_run(1, 300.0, seconds_per_update=2.0), write_run(2, None, updates=2)]
    page_content = {}
    monkeypatch.setattr(page, "write", lambda *_, **content: page_content.update(content))
    Comparison.of(runs).write(tmp_path / "out.html")
    by_steps, by_time = (chart.curves[-1] for chart in page_content["charts"])
    assert (by_steps.x[-1], by_steps.y[-1]) == (1000, 200)
    # When the fast run ends at 100, the slow one is half way to 300.
    assert (by_time.x[-1], by_time.y[-1]) == (10, 125)


def test_the_command_prints_scores_and_verdicts_and_writes_the_page(write_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runs = [write_run(seed, 10.0 * seed, status=status) for seed, status in enumerate(["met", "met", "violated"])]
    assert main(["compare", *runs, write_run(0, 77.0, env="<script>$x^$")]) == 0
    out = capsys.readouterr().out
    assert "median of 10 over 3 seeds\n" in out
    assert "heat: 2 met, 0 likely, 0 undecided, 1 violated" in out and "environments differ" in out
    text = (tmp_path / "compare.html").read_text(encoding="utf-8")
    assert "<script>" not in text and "&lt;script&gt;$x^$" in text
    assert "Return, against time" in text and "Cost: heat, against steps" in text


def test_json_is_all_that_goes_to_standard_output(write_run, tmp_path, capsys):
    assert main(["compare", write_run(0, None, updates=0), "--json", "--out", str(tmp_path / "c.html")]) == 0
    assert json.loads(capsys.readouterr().out)["groups"][0]["iqm"] is None
