"""A mistake in a plant is refused, with its name, its line or its time."""

import math

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import signal

import tether

KEYWORDS = {
    "dt": 1,
    "duration": 30,
    "states": {"level": 1.0},
    "inputs": {"pump": (0, 2)},
    "observe": ["level"],
    "reward": "-level",
}


def plant_with(equations=lambda v: {"level": v.pump - v.level}, **changes):
    return tether.Plant(equations, **KEYWORDS | changes)


def with_numpy(v):
    return {"level": np.sqrt(v.level)}


def with_if(v):
    if v.level > 1:
        return {"level": 0}
    return {"level": 1}


def with_math(v):
    return {"level": math.exp(v.level)}


def with_misspelling(v):
    return {"level": v.pmup}


@pytest.mark.parametrize(
    ("equations", "advice", "code"),
    [
        (with_numpy, "jnp.sqrt", "np.sqrt(v.level)"),
        (with_if, "jnp.where", "if v.level > 1:"),
        (with_math, "jnp.exp", "math.exp(v.level)"),
        (with_misspelling, "Did you mean pump", "v.pmup"),
    ],
)
def test_an_error_in_the_equations_names_the_line_and_what_to_write(equations, advice, code):
    with pytest.raises(tether.TetherError) as raised:
        plant_with(equations)
    message = str(raised.value)
    assert advice in message and code in message
    assert f"test_mistakes.py, line {equations.__code__.co_firstlineno + 1}" in message


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"states": {"level": 1, "heat": 2}}, "no derivative of heat"),
        ({"equations": lambda v: {"levle": 0}}, "'levle'.*Did you mean level"),
        ({"equations": lambda v: [0]}, "must return a dict"),
        ({"equations": lambda v: {"level": jnp.zeros(2)}}, "derivative of level must be one number"),
        ({"states": {"level": (2, 1)}}, "level has the empty range"),
        ({"inputs": {"pump": (1, 1)}}, "pump needs a lower and a higher bound"),
        ({"parameters": {"k": math.nan}}, "parameter k must be a finite number"),
        ({"parameters": {"level": 1}}, "level is in both states and parameters"),
        ({"parameters": {"time": 1}}, "meaning of its own"),
        ({"observe": ["lvl"]}, "observe names 'lvl'"),
        ({"reward": "-levl"}, "reward names 'levl'.*Did you mean level"),
        ({"noise": {"levle": 0.1}}, "noise names 'levle'"),
        ({"delay": {"pump": -1}}, "delay of pump must be at least 0"),
        ({"delay": {"pump": 1.5}, "discrete": True}, "whole steps"),
        ({"outputs": {"a": "b", "b": "a"}}, "depends on itself"),
        ({"signals": {"draw": tether.Steps(1, 0, every=5)}}, "draw has the empty range"),
        ({"signals": {"draw": ([0, 10, 30], [1, math.nan, 1])}}, "draw is nan at time 10"),
        ({"signals": {"draw": ([0, 10], [1, 2])}}, "covers the times 0 to 10"),
        ({"signals": {"draw": lambda time: 1 if time < 12 else math.inf}}, "draw at time"),
        ({"signals": {"draw": lambda time: np.random.random()}}, "called again"),
        ({"signals": {"draw": pd.Series(np.zeros(60))}, "dt": 0.5}, "times or steps"),
        ({"duration": 1e12}, "up to 200,000"),
        ({"paramters": {}}, "Did you mean parameters"),
    ],
)
def test_a_mistake_is_refused_where_the_plant_is_defined(changes, message):
    with pytest.raises(tether.TetherError, match=message):
        plant_with(**changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        # The level falls from 1 at a rate of 0.25.
        ({"equations": lambda v: {"level": -0.25 + 0 * jnp.sqrt(v.level)}}, "level becomes NaN or infinite at time 4,"),
        # The solution 1 / (1 - 0.4 t) has no value at 2.5.
        ({"equations": lambda v: {"level": 0.4 * v.level**2}}, "at time 2.5, where level is"),
        ({"outputs": {"root": lambda v: jnp.sqrt(6.5 - v.time)}}, "root is nan at time 7"),
    ],
)
def test_a_trajectory_that_goes_wrong_is_refused_with_the_name_and_the_time(changes, message):
    plant = plant_with(**changes)
    plant.reset(seed=0)
    with pytest.raises(tether.TetherError, match=message):
        for _ in range(30):
            plant.step([1])


@pytest.mark.parametrize(
    ("system", "changes", "message"),
    [
        (signal.dlti([1], [1, -0.5], dt=0.2), {}, "sampled every 0.2"),
        (signal.lti([1, 0, 0], [1, 1]), {}, "no state-space form"),
        (([[-1]], [[1, 1]], [[1]], [[0, 0]]), {"inputs": {"u[0]": (0, 1)}}, r"input u\[1\] is not given"),
        (([1], [1, 1]), {"inputs": {"valve": (0, 1)}}, "no such input. It has: u"),
        (([0.5], [1, -0.5], 1.0), {}, "Say which"),
        ("tank", {}, "python-control or SciPy"),
    ],
)
def test_a_linear_system_that_does_not_fit_is_refused(system, changes, message):
    keywords = {"dt": 1, "duration": 5, "inputs": {"u": (0, 1)}, "observe": ["y"], "reward": "y"}
    with pytest.raises(tether.TetherError, match=message):
        tether.Plant.from_state_space(system, **keywords | changes)
