"""`randomise` draws an environment's arguments for each episode, in training and in the verdict."""

import itertools
import json

import numpy as np
import pytest
from loops import PID, TRACK, Lag
from scipy import stats

import tether

DRAWN = [tether.Limit("gain", at_most=9, of="final"), tether.Limit("delay", at_most=9, of="final")]
RANGES = {"gain": (0.4, 0.6), "delay": (2, 4)}


def drawn(**settings):
    return tether.evaluate(PID, Lag, env_args={"length": 2}, randomise=RANGES, limits=DRAWN, **settings).costs


def test_a_range_is_drawn_uniformly_and_whole_numbers_include_both_ends():
    costs = drawn(episodes=300)
    assert stats.kstest(costs["gain"], stats.uniform(0.4, 0.2).cdf).pvalue > 0.01
    assert set(costs["delay"]) == {2, 3, 4}


def test_an_episodes_seed_decides_its_arguments():
    first, again, other = (drawn(episodes=10, seed=seed)["gain"] for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert (first != other).all()


def test_training_often_draws_the_corners():
    drawn = []

    def plant(gain=0.5, delay=3):
        drawn.append((gain, delay))
        return Lag(gain, delay, length=2)

    tether.train(plant, tether.CMAES(), randomise=RANGES, steps=900, eval_episodes=0)
    for corner in itertools.product(*RANGES.values()):
        assert 0.06 < drawn.count(corner) / len(drawn) < 0.2


def test_a_runs_verdict_and_its_later_evaluations_cover_the_range(tmp_path, tether_command):
    # Half of the episodes break this limit, and none would with the default gain.
    limit = tether.Limit("gain", at_most=0.5, of="final")
    run = tether.train(
        "loops:Lag", track=TRACK, start_from=PID, randomise=RANGES, limits=[limit], steps=5000, out=tmp_path / "run"
    )
    assert run.evaluation.verdicts["gain"].status == "violated"
    _, output, _ = tether_command("eval", run.folder, "--json")
    assert json.loads(output)["verdicts"]["gain"]["status"] == "violated"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"randomise": {"gain": (2, 1)}}, "the lower first"),
        ({"randomise": {"gain": 2}}, "two numbers"),
        ({"randomise": {"gian": (1, 2)}}, "gian"),
        ({"randomise": {"gain": (1, 2)}, "env_args": {"gain": 1}}, "both given a value and randomised"),
    ],
)
def test_a_bad_range_is_refused(settings, message):
    with pytest.raises(tether.TetherError, match=message):
        tether.evaluate(PID, Lag, **settings)
