"""A limit means the same in Python, in a flag and in a file, and is described to the user in words."""

import tomllib

import pytest

import tether
from tether import Limit
from tether.cli.flags import merge_flags
from tether.storage import config
from tether.training.plan import Plan

NOTATIONS = {
    "x=25": {"at_most": 25},
    "x <= 0.1 / step": {"at_most": 0.1, "per": "step"},
    "x>=0.95/step": {"at_least": 0.95, "per": "step"},
    "x=0.7%": {"chance": 0.007},
    "x=25@5%": {"at_most": 25, "chance": 0.05},
    "x>=-1e3 @ 0.05": {"at_least": -1000, "chance": 0.05},
    "x=Never": {"chance": 0},
}


@pytest.mark.parametrize("flag", NOTATIONS)
def test_a_limit_is_the_same_from_python_a_flag_and_a_file(flag):
    limit = Limit("x", cost="y", **NOTATIONS[flag])
    # The flag replaces the stored bound, and keeps the stored cost.
    stored = {"limits": {"x": {"at_least": 3, "per": "step", "cost": "y"}}}
    assert config.limits_of(merge_flags(stored, {"limit": [flag]})) == (limit,)
    written = config.to_text(Plan("Boiler-v0", tether.A2C(rollout=40, optimiser="adam"), limits=(limit,)))
    assert config.limits_of(tomllib.loads(written)) == (limit,)
    assert config.limits_of({"limits": {"x": flag.removeprefix("x")}}) == (Limit("x", **NOTATIONS[flag]),)


def test_a_table_takes_a_chance_in_percent_and_other_spellings_of_its_keys():
    table = tomllib.loads('[limits.x]\nAt-Most = "25"\nchance = "5 %"')
    assert config.limits_of(table) == (Limit("x", 25, chance=0.05),)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("x", "in quotes"),
        ("x>5", "NAME>=VALUE"),
        ("x=1,5", "x=25@5%"),
        ("x>=95%", "for a floor"),
        ("x=25@5", "as 0.05 for 5%"),
        ("x=1%/step", "cannot be per step"),
        ("x=nan", "finite"),
    ],
)
def test_a_limit_that_cannot_be_read_says_how_to_write_one(flag, message):
    with pytest.raises(tether.TetherError, match=message):
        config.limits_of(merge_flags({}, {"limit": [flag]}))


@pytest.mark.slow
def test_before_training_each_limit_is_described_with_the_episodes_that_its_verdict_needs(tether_command, tmp_path):
    flags = "--limit", "cost>=15", "--limit", "late=5%", "--cost", "late=next_obs[0] > 9", "--steps", "512"
    flags += ("--verbose",)
    status, output, shown = tether_command("train", "toys:Counter", "--algo", "a2c", "--out", tmp_path, *flags)
    before, _, after = shown.partition("steps/s")
    assert 'limit "cost": a mean of at least 15 per episode. The cost is info["cost"]' in before
    assert 'limit "late": any cost in at most 5% of episodes. The cost is next_obs[0] > 9' in before
    assert "at least 67 episodes" in before
    assert "choosing a policy takes up to" in before
    assert "cost 20, floor 15" in after
    assert "late in 16 of the last 16 episodes, limit 5%" in after
    assert "evaluating its limits: " in after
    assert status == 0
    assert "cost: likely " in output and "Mean 20 per episode" in output
    assert "late: violated " in output and "67 of 67" in output
    status, _, _ = tether_command("report", tmp_path)
    assert status == 0
    assert "100%" in (tmp_path / "report.html").read_text()
