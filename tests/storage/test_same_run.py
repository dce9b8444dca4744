"""A run is resumed only with the environment, the algorithm and the limits that it had."""

import functools
import json
import sys

import gymnasium as gym
import pytest
from bench import quick
from toys import Bandit, Counter

import tether
from tether import Limit


def is_above(obs, action, info, threshold):
    return obs[0] > threshold


def limits_with_threshold(threshold):
    return [Limit("heat", 1, functools.partial(is_above, threshold=threshold))]


def test_a_partial_is_known_by_the_numbers_bound_to_it(tmp_path):
    quick("toys:Counter", limits=limits_with_threshold(3), out=tmp_path)
    with pytest.raises(tether.TetherError, match='the cost of limit "heat"'):
        tether.resume(tmp_path, limits=limits_with_threshold(2))
    assert tether.resume(tmp_path, limits=limits_with_threshold(3), steps=320).steps == 320


def test_a_ledger_of_version_1_resumes_and_knows_its_cost_function_from_then_on(tmp_path):
    quick("toys:Counter", limits=limits_with_threshold(3), out=tmp_path)
    marks = {
        "the environment": "Counter",
        f'the cost of limit "heat" ({sys.implementation.cache_tag})': "a function with the hash 0123abcd",
    }
    (tmp_path / "ledger.json").write_text(json.dumps({"version": 1, "looks": 0, "marks": marks}))
    with pytest.raises(tether.TetherError, match="it is Bandit, and was Counter"):
        tether.resume(tmp_path, env=Bandit, limits=limits_with_threshold(3))
    assert tether.resume(tmp_path, limits=limits_with_threshold(3), steps=320).steps == 320
    with pytest.raises(tether.TetherError, match='the cost of limit "heat"'):
        tether.resume(tmp_path, limits=limits_with_threshold(2))


def heat(obs, action, info):
    return obs[0] > 3


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"env": "toys:Bandit"}, "the environment is not as this run had it: it is toys:Bandit"),
        ({"env": Bandit}, "it is Bandit, and was Counter"),
        ({"env": lambda length: gym.wrappers.TimeLimit(Bandit(), 5)}, "it is Bandit, and was Counter"),
        ({"env_args": {"length": 5}}, "length in env_args .* it is 5, and was 4"),
        ({"env_args": {"cost": 1}}, "cost in env_args .* was not given"),
        ({"algorithm": tether.A2C()}, "the algorithm .* was PPO"),
        ({"limits": [Limit("heat", 1, lambda obs, action, info: obs[0] > 2)]}, 'the cost of limit "heat"'),
        ({"limits": [Limit("heat", 1, "obs[0] > 3")]}, "was a function"),
        (
            {"limits": [Limit("heat", 1, heat), Limit("far", 1, "obs[0] > 1")]},
            r"it is obs\[0\] > 1, and was obs\[0\]>2",
        ),
        ({"limits": [Limit("heat", 1, heat), Limit("far", 1)]}, 'the cost of limit "far"'),
        ({"limits": [Limit("heat", 1, heat, chance=0.1)]}, "and was a mean of at most 1 per episode"),
    ],
)
@pytest.mark.slow
def test_resuming_with_something_else_is_refused_by_name_and_nothing_is_lost(tmp_path, given, message):
    limits = [Limit("heat", 1, heat), Limit("far", 1, "obs[0]>2")]
    quick("toys:Counter", env_args={"length": 4}, limits=limits, out=tmp_path, callback=lambda line: True)
    before = (tmp_path / "config.toml").read_text()
    with pytest.raises(tether.TetherError, match=message):
        tether.resume(tmp_path, **{"limits": limits, **given})
    assert (tmp_path / "config.toml").read_text() == before
    # Other names and other spacing do not make another cost.
    same = [Limit("heat", 1, lambda seen, action, info: seen[0] > 3), Limit("far", 1, "obs[0] > 2")]
    assert tether.resume(tmp_path, env=Counter, env_args={"length": 4}, limits=same).steps == 256
