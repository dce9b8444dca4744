"""A plant in training, in verdicts, in logs, in reports and in exported files."""

import json
import pickle
import shutil
import warnings

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from bench import flat, quick
from gymnasium.utils.env_checker import check_env

import tether
from tether.storage import identity, traces_file

SOURCE = """
import tether

plant = tether.Plant(
    lambda v: {"level": (v.pump - v.k * v.level) / 4},
    dt=0.5,
    duration=20,
    states={"level": (0.5, 1.5)},
    inputs={"pump": (0, 3)},
    parameters={"k": (0.8, 1.2)},
    signals={"target": tether.Steps(1, 2, every=10)},
    outputs={"energy": "0.5 * pump ** 2"},
    observe=["level", "target"],
    noise={"level": 0.01},
    reward="-abs(level - target)",
    units={"time": "min", "level": "m", "target": "m", "pump": "l/s"},
)
"""
DEFINED = {}
exec(SOURCE, DEFINED)
PLANT = DEFINED["plant"]
SPILL = tether.Limit("spill", chance=0.2, cost="level > 2.6")


def proportional(observation):
    return np.float32([np.clip(1.5 + 2 * (observation[1] - observation[0]), 0, 3)])


def test_it_is_a_valid_gymnasium_environment_that_can_be_copied():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(normalized space|infinity)")
        check_env(PLANT(), skip_render_check=True)
    assert PLANT().reset(seed=1)[1] == pickle.loads(cloudpickle.dumps(PLANT)).reset(seed=1)[1]


def test_its_hash_ignores_its_episode_and_sees_its_numbers():
    used = PLANT()
    used.reset(seed=0)
    assert identity.content_hash(used) == identity.content_hash(PLANT) != identity.content_hash(PLANT(k=1.0))


def test_the_compiled_batch_plays_the_episodes_and_the_costs_of_the_plant_alone():
    policy = quick(PLANT, eval_episodes=0).policy
    limits = [
        tether.Limit("low", at_most=5, cost="level < 1"),
        tether.Limit("energy", at_most=99),
        tether.Limit("moves", at_most=9, cost="abs(action[0] - previous_action[0]) + truncated"),
        tether.Limit("level", at_least=0.1, of="peak"),
    ]
    batched = tether.evaluate(policy, PLANT, limits=limits, episodes=40, seed=3)
    alone = tether.evaluate(policy, lambda: gym.Wrapper(PLANT()), limits=limits, episodes=40, seed=3, envs=1)
    np.testing.assert_allclose(batched.returns, alone.returns, rtol=1e-5)
    for limit in limits:
        np.testing.assert_allclose(batched.costs[limit.name], alone.costs[limit.name], rtol=1e-4)


def test_the_actuators_bounds_give_a_worst_case_and_a_states_starting_range_does_not():
    limits = [tether.Limit("energy", at_most=150), tether.Limit("pump", at_most=110), tether.Limit("level", at_most=99)]
    verdicts = tether.evaluate(proportional, PLANT, limits=limits, episodes=30).verdicts
    assert [(each.worst_case, each.status) for each in verdicts.values()] == [
        (180, "met"),
        (120, "met"),
        (None, "likely"),
    ]


def test_a_plant_that_is_made_with_a_random_number_gets_no_verdict():
    def made():
        return PLANT(k=np.random.uniform(0.8, 1.2))

    limit = tether.Limit("spill", chance=0.3, cost="level > 9")
    assert tether.evaluate(proportional, made, limits=[limit], episodes=12).verdicts["spill"].status == "undecided"


def test_arguments_and_randomise_change_the_plant():
    limit = tether.Limit("k", at_most=9, of="final")
    fixed = tether.evaluate(proportional, PLANT, env_args={"k": 3, "duration": 2}, limits=[limit], episodes=4)
    assert set(fixed.costs["k"]) == {3} and set(fixed.lengths) == {4}
    drawn = tether.evaluate(proportional, PLANT, randomise={"k": (4, 5)}, limits=[limit], episodes=4).costs["k"]
    assert len(set(drawn)) == 4 and ((drawn > 4) & (drawn < 5)).all()
    with pytest.raises(tether.TetherError, match="Did you mean target"):
        tether.evaluate(proportional, PLANT, env_args={"targte": 3})


def test_the_critic_sees_the_true_state_and_a_resumed_run_is_the_same(tmp_path):
    whole = quick(PLANT, steps=512, eval_episodes=0)
    assert whole.policy.spaces.observation[1].names == ("level", "k")
    assert whole.policy.act([1.0, 2.0]).shape == (1,)
    quick(PLANT, steps=512, eval_episodes=0, out=tmp_path, callback=lambda line: line["update"] == 3)
    resumed = tether.resume(tmp_path, env=PLANT)
    np.testing.assert_array_equal(flat(resumed.policy.controller), flat(whole.policy.controller))
    assert tether.load(tmp_path).act([1.0, 2.0]) == whole.policy.act([1.0, 2.0])


def test_a_declared_dead_time_gives_the_policy_a_history():
    assert quick(PLANT, env_args={"delay.pump": 2}, eval_episodes=0).policy.network.history > 4


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plant")
    (folder / "tank.py").write_text(SOURCE)
    limits = [SPILL, tether.Limit("energy", at_most=150), tether.Limit("settling_time", at_most=60)]
    name = f"{folder / 'tank.py'}:plant"
    return tether.train(
        name, track={"level": "target"}, limits=limits, steps=4000, eval_episodes=20, out=folder / "run"
    )


def test_track_and_the_gains_use_its_names(run):
    assert str(run.policy.gains).startswith("pump on target - level: Kp")
    # A time is in the plant's unit, so one that is not a whole number of steps cannot occur.
    settling_times = run.evaluation.costs["settling_time"]
    assert ((settling_times <= 10) | (settling_times == 120)).all() and not (settling_times % 0.5).any()


def test_the_traces_have_its_names_units_time_and_limits(run, tether_command):
    typical, _ = traces_file.read(run.folder)
    assert (typical.time_step, typical.time_unit) == (0.5, "min")
    assert [(each.name, each.unit, each.bounds) for each in typical.signals[:3]] == [
        ("level", "m", {"spill": 2.6}),
        ("pump", "l/s", None),
        ("energy, summed so far", "", {"energy": 150}),
    ]
    _, pump, energy, _ = typical.signals
    assert energy.values == pytest.approx(np.cumsum(0.5 * np.square(pump.values)), rel=1e-4)
    tether_command("report", run.folder)
    assert "the limit on spill" in (run.folder / "report.html").read_text()


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_the_c_header_has_its_names_units_and_period(run, tmp_path):
    tether.export(tether.load(run.folder), tmp_path / "policy.c", force=True)
    header = (tmp_path / "policy.h").read_text()
    for text in "observation[1]: target (m)", "action[0]: pump (l/s)", "in min. */\n#define POLICY_PERIOD 0.5":
        assert text in header


def test_the_command_varies_a_parameter(run, tether_command, tmp_path):
    flags = "--vary", "k=1,9", "--limit", "low=never", "--cost", "low=level<0.4", "--episodes", 5
    _, output, _ = tether_command("eval", run.folder, *flags, "--out", tmp_path / "vary.html")
    # With k at 9, the pump cannot hold the level above 1/3.
    assert "violated" in output.partition("\n9")[2] + output.partition(" 9 ")[2]


def test_an_edit_to_a_keyword_is_noticed(run, tether_command):
    file = run.folder.parent / "tank.py"
    file.write_text(SOURCE.replace("(0.8, 1.2)", "(0.8, 1.25)"))
    status, _, error = tether_command("resume", run.folder, "--steps", 9000)
    file.write_text(SOURCE)
    assert status == 2 and "parameters['k'] changed" in error


def test_a_policy_is_refused_where_the_observation_is_reordered_or_dt_differs(run):
    for changes, message in ({"observe": ["target", "level"]}, "does not fit"), ({"dt": 1}, "acts every 0.5"):
        with pytest.raises(tether.TetherError, match=message):
            tether.evaluate(run.policy, PLANT(**changes), limits=[])


def write_log(path, period):
    readings = np.random.default_rng(0).uniform(1, 1.7, (200, 2))
    rows = [
        f"{period * row},{target},{proportional([level, target])[0]},{level}"
        for row, (level, target) in enumerate(readings)
    ]
    path.write_text("\n".join(["time,Target,pump (l/s),level", *rows]))
    return path


def test_a_logs_columns_may_have_its_names_in_any_order(tmp_path):
    run = quick(PLANT, logs=write_log(tmp_path / "log.csv", 0.5), eval_episodes=0)
    assert run.imitation.explained > 0.9


def test_a_log_with_another_period_is_refused(tmp_path):
    with pytest.raises(tether.TetherError, match=r"2 apart, but the plant's dt is 0\.5 min"):
        quick(PLANT, logs=write_log(tmp_path / "log.csv", 2))


def test_a_recorded_log_has_its_names(tmp_path):
    tether.evaluate(proportional, PLANT, episodes=2, record=tmp_path / "log.csv")
    assert (tmp_path / "log.csv").read_text().startswith("episode,observation.level,observation.target,action.pump,")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ReplayTRPO", "SAC", "TRPO", "A2C", "NPG", "CMAES"])
def test_every_algorithm_trains_on_it_from_a_controller(name):
    run = tether.train(
        PLANT, getattr(tether, name)(), start_from=proportional, steps=2500, limits=[SPILL], eval_episodes=10
    )
    assert run.evaluation.mean_return > 1.5 * run.evaluation.against.returns.other


@pytest.mark.slow
def test_a_sweep_takes_a_plant_as_an_object(tmp_path):
    study = tether.sweep(
        PLANT, tether.CMAES(), vary={"env_args.k": [1, 9]}, seeds=1, steps=3000, out=tmp_path / "study"
    )
    assert not study.failures
    assert json.loads((study.best.folder / "summary.json").read_text())["algo"] == "cma-es"
    assert (
        max(run.evaluation.mean_return for run in study.runs)
        > -20
        > min(run.evaluation.mean_return for run in study.runs)
    )
