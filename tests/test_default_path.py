"""A continuous plant goes from training to C with no setting but its budget, as it would for a new user."""

import json

from toys import Drift

import tether


def test_the_default_algorithm_trains_resumes_and_is_reported_and_exported(tmp_path, tether_command):
    run = tmp_path / "run"
    # No episode lasts 30 steps, and no step costs more than 2.
    limit = "--limit", "cost=50", "--worst-case", "cost=60"
    assert tether_command("train", "toys:Drift", *limit, "--steps", "2k", "--out", run)[0] == 0
    status, output, _ = tether_command("resume", run, "--steps", "4k", "--require-met")
    assert status == 0 and "cost: met" in output
    assert json.loads((run / "summary.json").read_text())["algo"] == "replay-trpo"

    comparison = tether.evaluate(run, Drift, against=lambda observation: [0.0, 0.0]).against
    assert comparison.status == "better"
    assert tether_command("report", run)[0] == 0
    assert "cost: met" in tether_command("eval", run)[1]
    assert tether.export(tether.load(run), tmp_path / "policy.c", require_met=True).verdicts == {"cost": "met"}
