"""A plant's trajectories, against SciPy's integrator, python-control and closed forms."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, signal

import tether
from tether.maths import integration


def played(plant, actions, seed=0):
    """Each name's true values from time 0, and the observations under "observed"."""
    observation, info = plant.reset(seed=seed)
    rows = [info | {"observed": observation}]
    for action in actions:
        observation, _, terminated, truncated, info = plant.step(np.atleast_1d(action))
        rows.append(info | {"observed": observation})
    assert truncated or terminated
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def reference(rates, start, actions, dt, delay=0.0):
    """Integrate each stretch over which the delayed action is constant. Before the first, the action is 0."""
    samples = np.arange(len(actions) + 1) * dt
    edges = np.unique(np.round([*samples, *(samples + delay)], 12))
    states = {0.0: start}
    for begin, end in itertools.pairwise(edges[edges <= samples[-1] + 1e-9]):
        index = math.floor(((begin + end) / 2 - delay) / dt)
        action = actions[index] if index >= 0 else 0.0
        solution = integrate.solve_ivp(
            rates, (begin, end), states[begin], "LSODA", args=(action,), rtol=1e-11, atol=1e-16
        )
        states[end] = solution.y[:, -1]
    return np.array([states[time] for time in np.round(samples, 12)])


def assert_close(actual, expected, share=1e-5):
    assert (np.abs(actual - expected).max(0) <= share * np.ptp(expected, axis=0)).all()


@pytest.mark.parametrize("method", [integration.EXPLICIT, integration.STIFF])
def test_halving_the_steps_shrinks_the_error_by_the_order_of_the_method(method):
    def error(count):
        # The second entry is the time, and the solution is exp(sin(time)).
        def step(_, state):
            return method.step(lambda x: jnp.array([x[0] * jnp.cos(x[1]), 1]), state, 4 / count)[0]

        return abs(jax.lax.fori_loop(0, count, step, jnp.array([1.0, 0.0]))[0] - math.exp(math.sin(4)))

    with jax.enable_x64(True):
        assert math.log2(error(40) / error(80)) > method.error_order - 0.3


@pytest.mark.parametrize("delay", [0, 0.43])
def test_a_pendulum_with_a_varying_load_and_a_dead_time(delay):
    plant = tether.Plant(
        lambda v: {"angle": v.speed, "speed": v.torque + v.wind - v.g * jnp.sin(v.angle) - 0.2 * v.speed},
        dt=0.2,
        duration=12,
        states={"angle": (0.5, 1), "speed": 0},
        inputs={"torque": (-2, 2)},
        parameters={"g": (9, 10)},
        signals={"wind": lambda time: math.sin(2 * time) + (time > 5.05)},
        delay={"torque": delay},
        observe=["angle"],
        reward="-angle ** 2",
    )
    actions = np.random.default_rng(0).uniform(-2, 2, 60)
    values = played(plant, actions)

    def rates(time, x, torque):
        return [x[1], torque + math.sin(2 * time) + (time > 5.05) - values["g"][0] * math.sin(x[0]) - 0.2 * x[1]]

    expected = reference(rates, [values["angle"][0], 0], actions, 0.2, delay)
    assert_close(np.column_stack([values["angle"], values["speed"]]), expected, share=5e-5)


def test_robertsons_stiff_reaction_whose_states_differ_by_five_orders_of_magnitude():
    def rates(time, x, feed):
        a, b, c = x
        return [feed - 0.04 * a + 1e4 * b * c, 0.04 * a - 1e4 * b * c - 3e7 * b**2, 3e7 * b**2]

    plant = tether.Plant(
        lambda v: dict(zip("abc", rates(0, [v.a, v.b, v.c], v.feed), strict=True)),
        dt=20,
        duration=800,
        states={"a": 1, "b": 0, "c": 0},
        inputs={"feed": (0, 0.002)},
        observe=["c"],
        reward="c",
    )
    actions = np.random.default_rng(0).uniform(0, 0.002, 40)
    values = played(plant, actions)
    assert_close(np.column_stack([values[name] for name in "abc"]), reference(rates, [1, 0, 0], actions, 20))


def test_a_plant_that_only_later_becomes_stiff():
    plant = tether.Plant(
        lambda v: {"x": jnp.where(v.time < 30, 1, 1e9) * (v.u - v.x)},
        dt=1,
        duration=40,
        states={"x": 0},
        inputs={"u": (0, 50)},
        observe=["x"],
        reward="x",
    )
    np.testing.assert_allclose(played(plant, np.arange(40.0))["x"][32:], np.arange(31, 40), rtol=1e-6)


def integrator(**changes):
    keywords = {
        "dt": 0.5,
        "duration": 10,
        "states": {"x": 0},
        "inputs": {"u": (-4, 4)},
        "observe": ["x"],
        "reward": "x",
    }
    return tether.Plant(lambda v: {"x": v.u}, **keywords | changes)


def test_a_measurement_is_delayed_by_any_time_and_the_info_is_not():
    values = played(integrator(delay={"x": 1.2}, outputs={"square": "x ** 2"}), np.full(20, 2.0))
    np.testing.assert_allclose(values["x"], 2 * values["time"])
    np.testing.assert_allclose(values["square"], values["x"] ** 2)
    np.testing.assert_allclose(values["observed"][:, 0], 2 * np.maximum(values["time"] - 1.2, 0), atol=1e-6)


def test_a_range_of_dead_times_is_drawn_for_each_episode():
    plant = integrator(delay={"u": (1, 3)}, initial_inputs={"u": 0})
    delays = [10 - played(plant, np.ones(20), seed)["x"][-1] for seed in range(30)]
    assert 1 <= min(delays) < 1.3 and 2.7 < max(delays) <= 3 and len(set(delays)) == 30


def test_an_actuator_is_clipped_and_moves_at_its_rate_limit_from_where_it_starts():
    plant = integrator(rate_limit={"u": 2}, parameters={"rest": -2}, initial_inputs={"u": "rest"})
    np.testing.assert_allclose(played(plant, np.full(20, 99.0))["u"], np.minimum(np.arange(-2, 19), 4))


def test_noise_has_its_standard_deviation_and_follows_the_seed():
    plant = integrator(duration=500, noise={"x": 0.3})
    first, again, other = (played(plant, np.zeros(1000), seed) for seed in (1, 1, 2))
    assert first["observed"].std() == pytest.approx(0.3, rel=0.1) and not first["x"].any()
    assert (first["observed"] == again["observed"]).all() and (first["observed"] != other["observed"]).all()


def test_every_kind_of_signal():
    signals = {
        "number": 3,
        "drawn": (1, 2),
        "steps": tether.Steps(0, 1, every=2),
        "ramps": tether.Steps(0, 1, every=5, ramp=2),
        "series": ([0, 4, 4, 10], [0, 2, 7, 1]),
        "pandas": pd.Series([1.0, 6.0], index=[0, 10]),
        "each_step": np.arange(20) ** 2,
        "function": lambda time: jnp.sin(time),
    }
    values = played(integrator(signals=signals), np.zeros(20))
    time = values["time"]
    assert set(values["number"]) == {3} and len(set(values["drawn"])) == 1 and 1 < values["drawn"][0] < 2
    assert time[1:][np.diff(values["steps"]) != 0].tolist() == [2, 4, 6, 8]
    np.testing.assert_allclose(values["ramps"], np.interp(time, [5, 7], values["ramps"][[0, -1]]))
    np.testing.assert_allclose(values["series"], np.where(time < 4, time / 2, 11 - time))
    np.testing.assert_allclose(values["pandas"], 1 + time / 2)
    np.testing.assert_allclose(values["each_step"][:20], np.arange(20) ** 2)
    np.testing.assert_allclose(values["function"], np.sin(time), atol=1e-9)


def test_a_pulse_between_two_control_steps_is_not_missed():
    pulse = [0, 2.2, 2.2, 2.21, 2.21, 10], [0, 0, 100, 100, 0, 0]
    plant = tether.Plant(
        lambda v: {"x": v.load},
        **{"dt": 1, "duration": 10, "states": {"x": 0}, "inputs": {"u": (0, 1)}, "observe": ["x"], "reward": "x"},
        signals={"load": pulse},
    )
    assert played(plant, np.zeros(10))["x"][-1] == pytest.approx(1)


def test_nor_is_a_pulse_that_is_written_with_the_time():
    plant = tether.Plant(
        lambda v: {"x": 10 * ((v.time > 2.35) & (v.time < 2.45))},
        **{"dt": 1, "duration": 4, "states": {"x": 0}, "inputs": {"u": (0, 1)}, "observe": ["x"], "reward": "x"},
    )
    assert played(plant, np.zeros(4))["x"][-1] == pytest.approx(1, abs=1e-4)


def test_difference_equations_and_a_condition_that_ends_the_episode():
    plant = tether.Plant(
        lambda v: {"count": v.growth * v["count"] + v.u},
        discrete=True,
        dt=1,
        duration=50,
        states={"count": 1},
        inputs={"u": (0, 1)},
        outputs={"growth": lambda v: 2},
        terminate="count > 100",
        observe=["count"],
        reward="-1000 * terminated",
    )
    plant.reset()
    steps = [plant.step([1])[:3] for _ in range(6)]
    assert [observation[0] for observation, *_ in steps] == [3, 7, 15, 31, 63, 127]
    assert [tuple(rest) for _, *rest in steps] == [(0, False)] * 5 + [(-1000, True)]


LINEAR = {"dt": 0.1, "duration": 5, "reward": "0"}


def test_a_state_space_model_agrees_with_forced_response():
    control = pytest.importorskip("control")
    a, b, c = [[0, 1, 0], [-4, -0.4, 1], [0, 0, -5000]], [[0, 0], [0, 1], [5000, 0]], [[1, 0, 0], [0, 1, 1]]
    system = control.ss(a, b, c, 0, inputs=["force", "load"], outputs=["place", "other"])
    actions = np.random.default_rng(0).uniform(-1, 1, 50)
    for given in system, control.c2d(system, 0.1):
        plant = tether.Plant.from_state_space(
            given,
            **LINEAR,
            states={"x[0]": 0.3},
            inputs={"force": (-1, 1)},
            signals={"load": tether.Steps(-1, 1, every=1)},
            observe=["place"],
        )
        values = played(plant, actions)
        inputs = [np.append(actions, 0), values["load"]]
        expected = control.forced_response(control.c2d(system, 0.1), values["time"], inputs, [0.3, 0, 0])
        assert_close(np.column_stack([values["place"], values["other"]]), expected.outputs.T, share=1e-9)
        assert_close(values["x"], expected.states.T, share=1e-9)


@pytest.mark.parametrize("form", ["scipy", "tuple", "control"])
def test_a_transfer_function_with_a_fractional_dead_time_has_the_textbooks_step_response(form):
    maker = {"scipy": signal.TransferFunction, "tuple": lambda *parts: parts}.get(form)
    system = (maker or pytest.importorskip("control").tf)([2], [3, 1])
    plant = tether.Plant.from_state_space(
        system, **LINEAR, names={"u": "valve"}, inputs={"valve": (0, 1)}, delay={"valve": 0.73}, observe=["y"]
    )
    values = played(plant, np.ones(50))
    assert_close(values["y"], 2 * (1 - np.exp(-np.maximum(values["time"] - 0.73, 0) / 3)), share=1e-6)


def test_scipys_discretised_matrices_keep_their_period():
    system = signal.cont2discrete(signal.tf2ss([1], [5, 1]), 0.1)
    values = played(tether.Plant.from_state_space(system, **LINEAR, inputs={"u": (0, 1)}, observe=["y"]), np.ones(50))
    assert_close(values["y"], 1 - np.exp(-values["time"] / 5), share=1e-9)


def test_a_matrix_of_transfer_functions():
    system = pytest.importorskip("control").tf([[[1], [2]], [[0], [3, 0]]], [[[1, 1], [2, 1]], [[1], [1, 1]]])
    plant = tether.Plant.from_state_space(system, **LINEAR, inputs={"u": (-2, 2)}, observe=["y"])
    values = played(plant, np.tile([1.0, -1.0], (50, 1)))
    time = values["time"][1:]
    expected = [1 - np.exp(-time) - 2 * (1 - np.exp(-time / 2)), -3 * np.exp(-time)]
    np.testing.assert_allclose(values["observed"][1:].T, expected, atol=1e-6)
