"""A run is resumed only with the plant, the rule and the limits that it had."""

import functools

import gymnasium as gym
import pytest
from bench import quick
from toys import Bandit, Counter

import tether
from tether import Limit


def test_a_partial_is_known_by_the_numbers_bound_to_it(tmp_path):
    def over(obs, action, info, most):
        return obs[0] > most

    quick("toys:Counter", limits=[Limit("heat", 1, functools.partial(over, most=3))], out=tmp_path)
    with pytest.raises(tether.TetherError, match='the cost of limit "heat"'):
        tether.resume(tmp_path, limits=[Limit("heat", 1, functools.partial(over, most=2))])
    assert tether.resume(tmp_path, limits=[Limit("heat", 1, functools.partial(over, most=3))], steps=320).steps == 320


def heat(obs, action, info):
    return obs[0] > 3


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"env": "toys:Bandit"}, "the environment is not as this run had it: it is toys:Bandit"),
        ({"env": Bandit}, "it is Bandit, and was Counter"),
        ({"env": lambda: gym.wrappers.TimeLimit(Bandit(), 5)}, "it is Bandit, and was Counter"),
        ({"env_args": {"length": 5}}, "length in env_args .* it is 5, and was 4"),
        ({"env_args": {"cost": 1}}, "cost in env_args .* was not given"),
        ({"algorithm": tether.PPO()}, "the algorithm .* was A2C"),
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
    if callable(given.get("env")) and not isinstance(given["env"], type):
        given = {"env": lambda length, make=given["env"]: make()}
    with pytest.raises(tether.TetherError, match=message):
        tether.resume(tmp_path, **{"limits": limits, **given})
    assert (tmp_path / "config.toml").read_text() == before
    same = [Limit("heat", 1, lambda seen, action, info: seen[0] > 3), Limit("far", 1, "obs[0] > 2")]
    assert tether.resume(tmp_path, env=Counter, env_args={"length": 4}, limits=same).steps == 256
