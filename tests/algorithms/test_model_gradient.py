"""ModelGradient, on plants whose best controller is known."""

import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from bench import flat

import tether
from tether.training.plan import Options, Plan

SMALL = tether.Network(hidden=(16,))
SOURCE = """
import tether

plant = tether.Plant(
    lambda v: {"level": (v.pump - v.k * v.level) / 4},
    dt=1,
    duration=30,
    states={"level": (0.5, 1.5)},
    inputs={"pump": (0, 3)},
    parameters={"k": (0.8, 1.2)},
    signals={"target": tether.Steps(1, 2, every=15)},
    observe=["level", "target"],
    noise={"level": 0.01},
    delay={"pump": 2},
    reward="-abs(level - target)",
)
"""
DEFINED = {}
exec(SOURCE, DEFINED)
TANK = DEFINED["plant"]


def proportional(observation):
    level, target = observation
    return np.float32([np.clip(target + 0.3 * (target - level), 0, 3)])


def gain_plant(**changes):
    """After each step, x is the action plus `luck`, which the policy does not observe."""
    keywords = {"states": {"x": 0}, "inputs": {"u": (0, 3)}, "observe": ["x"], "reward": "x", "duration": 1}
    keywords |= {"parameters": {"luck": (-0.2, 0.2)}} | changes
    return tether.Plant(lambda v: {"x": v.u + v.luck}, discrete=True, dt=1, **keywords)


def default_for(plant, limits=(), steps=10**6):
    plan = Plan(plant, tether.PPO(), Options(steps=steps), limits=tuple(limits), default_algorithm_settings={})
    return plan.resolved(plan.environment()).algorithm.name


def test_it_is_the_default_where_there_is_a_gradient_and_enough_steps():
    assert default_for(TANK) == "model-gradient"
    assert default_for(gain_plant(reward="0.9 < x < 1.1")) == "model-gradient"
    assert default_for(TANK, steps=20_000) == "replay-trpo"
    assert default_for(TANK, [tether.Limit("spill", at_most=0, cost=lambda info: info["level"] > 2)]) == "replay-trpo"
    assert default_for(gain_plant(reward=lambda v: jnp.where(abs(v.x - 1) < 0.3, 1.0, 0.0))) == "replay-trpo"


@pytest.mark.parametrize(
    ("env", "cause"),
    [("Pendulum-v1", "not a tether.Plant"), (gain_plant(reward=lambda v: jnp.floor(3 * v.x)), "changes by jumps")],
)
def test_without_a_gradient_it_names_the_algorithm_to_use(env, cause):
    with pytest.raises(tether.TetherError, match=f"{cause}.*Use ReplayTRPO"):
        tether.train(env, tether.ModelGradient())


@pytest.mark.parametrize(("heat", "runs_away"), [(-0.3, False), (0.3, True)])
def test_a_plant_that_is_stable_at_its_starts_counts_as_unstable_if_it_runs_away_later(heat, runs_away):
    """An error grows by the factor 1 + 0.4 x, and x stays negative only if `heat` is."""
    plant = tether.Plant(
        lambda v: {"x": jnp.minimum(v.x + 0.2 * (heat + v.x**2 + v.u), 50)},
        discrete=True,
        dt=1,
        duration=60,
        states={"x": (-1, -0.5)},
        inputs={"u": (-1, 1)},
        observe=["x"],
        reward="-x ** 2",
    )
    assert (plant.recipe.simulator.growth > 1) == runs_away


@pytest.mark.slow
@pytest.mark.parametrize(("pole", "duration"), [(0.95, 30), (1.2, 150)], ids=["stable", "unstable and long"])
def test_it_comes_within_two_percent_of_the_riccati_solution(pole, duration):
    plant = tether.Plant(
        lambda v: {"x": pole * v.x + 0.1 * v.speed, "speed": 0.9 * v.speed + 0.2 * v.u},
        discrete=True,
        dt=1,
        duration=duration,
        states={"x": (-1, 1), "speed": (-1, 1)},
        inputs={"u": (-20, 20)},
        observe=["x", "speed"],
        reward="-(x ** 2 + speed ** 2 + 0.1 * u ** 2)",
    )
    policy = tether.train(plant, network=SMALL, steps=2_000_000, eval_episodes=0).policy
    a, b = np.array([[pole, 0.1], [0, 0.9]]), np.array([[0], [0.2]])
    # A step is charged for the state after it, so the first state is free.
    cost_to_go = scipy.linalg.solve_discrete_are(a, b, np.eye(2), [[0.1]]) - np.eye(2)
    cost = optimum = 0
    for seed in range(30):
        observation, _ = plant.reset(seed=seed)
        optimum += observation @ cost_to_go @ observation
        for _ in range(duration):
            observation, reward, *_ = plant.step(policy.act(observation))
            cost -= reward
    assert 0.97 * optimum < cost < 1.02 * optimum


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "best"),
    [
        (tether.Limit("high", at_most=0, cost="x > 2 or x < -1"), 1.8),
        (tether.Limit("high", chance=0.25, cost="not x <= 2"), 1.9),
        (tether.Limit("x", at_most=2, worst_case=3.2), 2),
        (tether.Limit("spare", at_least=1, cost="3 - x", worst_case=-0.2), 2),
    ],
    ids=["never", "chance", "mean", "floor"],
)
def test_each_kind_of_limit_is_met_near_the_best_return_that_it_allows(limit, best):
    run = tether.train(gain_plant(), limits=[limit], network=SMALL, steps=100_000)
    assert run.evaluation.verdicts[limit.name].status == "met"
    assert best - 0.12 < run.evaluation.mean_return < best + 0.01


@pytest.mark.slow
def test_other_units_give_the_same_policy():
    def trained(kelvin, second):
        plant = tether.Plant(
            lambda v: {"T": (v.heat - (v.T - 300 * kelvin)) / (5 * second)},
            dt=second,
            duration=20 * second,
            states={"T": (300 * kelvin, 320 * kelvin)},
            inputs={"heat": (0, 60 * kelvin)},
            signals={"target": (310 * kelvin, 335 * kelvin)},
            observe=["T", "target"],
            noise={"T": 0.1 * kelvin},
            reward="-(T - target) ** 2",
        )
        limits = [tether.Limit("hot", chance=0.05, cost=f"T > {330 * kelvin}")]
        run = tether.train(plant, limits=limits, network=SMALL, steps=300_000, eval_episodes=0)
        return np.array([line["return"] for line in run.metrics]) / kelvin**2

    returns = trained(kelvin=1, second=1)
    assert returns[-1] > returns[0] / 2
    np.testing.assert_allclose(trained(kelvin=1000, second=1 / 3600), returns, rtol=0.03)


@pytest.mark.slow
def test_a_reward_that_is_a_step_is_learned():
    run = tether.train(gain_plant(duration=5, reward="2.2 < x < 2.8"), network=SMALL, steps=200_000)
    assert run.evaluation.mean_return == 5


@pytest.mark.slow
def test_it_keeps_an_episode_from_ending_early():
    plant = tether.Plant(
        lambda v: {"angle": v.spin, "spin": 10 * jnp.sin(v.angle) + v.torque},
        dt=0.05,
        duration=5,
        states={"angle": (-0.1, 0.1), "spin": (-0.1, 0.1)},
        inputs={"torque": (-5, 5)},
        observe=["angle", "spin"],
        terminate="abs(angle) > 0.4",
        reward="1",
    )
    assert tether.train(plant, network=SMALL, steps=400_000).evaluation.mean_return == 100


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [{"network": SMALL}, {"network": tether.Network(hidden=(16,), memory=8)}, {"track": {"level": "target"}}],
    ids=["history", "memory", "track"],
)
def test_each_structure_beats_its_start_behind_a_dead_time_and_exports(arguments, tmp_path):
    run = tether.train(TANK, start_from=proportional, steps=400_000, out=tmp_path / "run", **arguments)
    assert 'algo = "model-gradient"' in (tmp_path / "run/config.toml").read_text()
    assert run.evaluation.against.status == "better"
    assert len(run.policy.memory)
    if shutil.which("cc"):
        # An export that disagreed with `policy.act` would raise an error.
        assert "float *memory" in str(tether.export(run.policy, tmp_path / "policy.c"))


@pytest.mark.slow
def test_a_resumed_run_is_the_run_that_was_not_stopped(tmp_path, tether_command):
    (tmp_path / "tank.py").write_text(SOURCE)
    limits = [tether.Limit("spill", at_most=0, cost="level > 2.1"), tether.Limit("pump", at_most=44)]
    arguments = {"limits": limits, "network": SMALL, "steps": 200_000, "eval_episodes": 50}
    env = f"{tmp_path}/tank.py:plant"
    whole = tether.train(env, **arguments)
    tether.train(env, out=tmp_path / "run", callback=lambda line: line["steps"] > 80_000, **arguments)
    resumed = tether.resume(tmp_path / "run")
    assert resumed.steps == whole.steps
    np.testing.assert_array_equal(flat(resumed.policy.controller), flat(whole.policy.controller))
    assert tether_command("report", tmp_path / "run")[0] == 0


@pytest.mark.slow
def test_a_sweep_varies_its_settings(tmp_path):
    (tmp_path / "tank.py").write_text(SOURCE)
    vary = {"learning_rate": [1e-7, 0.005]}
    env = f"{tmp_path}/tank.py:plant"
    study = tether.sweep(env, tether.ModelGradient(), vary=vary, seeds=1, steps=100_000, out=tmp_path / "study")
    assert "learning_rate = 0.005" in (study.best.folder / "config.toml").read_text()
