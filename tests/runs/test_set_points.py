"""Runs with `track`: the copy of a PID, the linear law that training returns, and what is shipped."""

import ctypes
import functools
import json
import re
import shutil
import subprocess

import gymnasium as gym
import numpy as np
import pytest
from bench import flat
from loops import PID, TRACK, Lag, closed_loop

import tether
from tether.storage import traces_file

# A search this narrow cannot move, so the run returns the copy of its starting controller.
STANDING_STILL = tether.CMAES(step_size=1e-9)


@functools.cache
def trained():
    return tether.train(Lag, track=TRACK, start_from=PID, steps=12_000, progress=False)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("set-points") / "run"
    limits = [tether.Limit("travel", at_most=40)]
    return tether.train("loops:Lag", track=TRACK, start_from=PID, limits=limits, steps=8000, out=folder, progress=False)


def total_error(controller, **arguments):
    return sum(np.abs(closed_loop(Lag(**arguments), controller, seed)[0]).sum() for seed in range(900, 920))


def test_the_trained_law_beats_the_pid_in_a_plain_loop():
    run = trained()
    assert run.evaluation.against.status == "better"
    assert total_error(run.policy) < 0.9 * total_error(PID())


@pytest.mark.parametrize(("set_point", "load"), [(40, 0), (12, 6), (25, -10)])
def test_no_offset_persists_at_set_points_and_loads_beyond_those_of_training(set_point, load):
    errors, _ = closed_loop(Lag(noise=0, length=600, set_point=set_point, load=load), trained().policy)
    assert np.abs(errors[-100:]).max() < 1e-3


def test_a_plant_at_rest_starts_without_a_bump():
    env = Lag(noise=0)
    observation, _ = env.reset(seed=4)
    policy = trained().policy
    policy.reset()
    assert policy.act(observation)[0] == pytest.approx(env.valve, abs=1e-3)


def test_a_long_saturation_does_not_wind_the_law_up():
    policy = trained().policy

    def steps_to_leave_the_bound(saturated_steps):
        policy.reset()
        for _ in range(saturated_steps):
            action = policy.act([50, 60, 100])
        assert action[0] == 100
        return next(step for step in range(1000) if policy.act([50, 45, 100])[0] < 100)

    assert steps_to_leave_the_bound(2000) == steps_to_leave_the_bound(100) < 3


def test_at_steady_state_the_valve_moves_at_most_twice_as_far_as_under_the_pid():
    def travel(controller):
        _, actions = closed_loop(Lag(length=1000, load=0), controller)
        return np.abs(np.diff(actions[100:])).sum()

    assert travel(trained().policy) < 2 * travel(PID())


@pytest.mark.parametrize("track", [TRACK, None])
def test_a_pid_is_copied_with_its_own_gains(track):
    pid = functools.partial(PID, kp=1.5, ki=0.25, kd=0.8)
    run = tether.train(Lag, STANDING_STILL, track=track, start_from=pid, steps=5000, progress=False)
    gains = run.policy.gains
    assert [gains.proportional.item(), gains.integral.item()] == pytest.approx([1.5, 0.25], rel=1e-2)
    np.testing.assert_allclose(closed_loop(Lag(), run.policy)[1], closed_loop(Lag(), pid())[1], atol=0.02)
    if track:
        assert gains.derivative.item() == pytest.approx(0.8, rel=1e-2)
        assert "action[0] on obs[1] - obs[0]: Kp 1.5, Ki 0.25 per step, Kd 0.8 steps" in str(gains)
    # The copy differs from the PID only by rounding, which makes it neither better nor worse.
    assert run.evaluation.against.status == "undecided"
    assert run.evaluation.against.message.startswith("Training found nothing better")


def test_without_track_a_set_point_that_differs_only_between_episodes_is_found():
    class Held(Lag):
        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.set_point = self.next_set_point
            return self._observe(), {}

    run = tether.train(Held, STANDING_STILL, start_from=PID, steps=8000, eval_episodes=0)
    assert run.imitation.explained > 0.999
    assert run.policy.gains.integral.item() == pytest.approx(0.1, rel=1e-2)


def test_a_search_that_collapses_is_undone_and_reported(tmp_path, tether_command):
    class KnifeEdge(Lag):
        """Charges heavily for any action but the PID's."""

        def reset(self, *, seed=None, options=None):
            self.pid = PID()
            self.shown, info = super().reset(seed=seed)
            return self.shown, info

        def step(self, action):
            charge = 100 * (abs(action[0] - self.pid.act(self.shown)[0]) > 1e-3)
            self.shown, reward, *rest = super().step(action)
            return self.shown, reward - charge, *rest

    with pytest.warns(UserWarning, match="collapse was undone"):
        run = tether.train(KnifeEdge, track=TRACK, start_from=PID, steps=6000, out=tmp_path / "run")
    assert run.metrics[-1]["collapses"] >= 1
    assert run.evaluation.against.status != "worse"
    assert tether_command("report", run.folder)[0] == 0
    assert "collapse" in (run.folder / "report.html").read_text()


@pytest.mark.parametrize("gain", [0.5, -0.5])
def test_from_scratch_a_plant_of_either_sign_is_held_at_its_set_point(gain):
    def plant(**arguments):
        env = Lag(**arguments)
        if gain > 0:
            return env
        return gym.wrappers.TransformAction(env, lambda action: 100 - action, env.action_space)

    run = tether.train(plant, track=TRACK, steps=15_000, progress=False)
    errors, _ = closed_loop(plant(noise=0, length=400, set_point=36, load=3), run.policy)
    assert np.abs(errors[-50:]).max() < 1e-2
    assert -run.evaluation.mean_return < total_error(PID()) / 20


def test_a_resumed_search_ends_with_the_same_weights(tmp_path):
    settings = {"track": TRACK, "start_from": PID, "steps": 6000, "eval_episodes": 0, "progress": False}
    whole = tether.train(Lag, **settings)
    part = tether.train(Lag, **settings, out=tmp_path / "run", callback=lambda line: line["update"] == 3)
    assert part.steps < whole.steps
    resumed = tether.resume(tmp_path / "run", env=Lag, progress=False)
    np.testing.assert_array_equal(flat(resumed.policy.controller), flat(whole.policy.controller))


def test_the_policy_file_needs_no_python_controller(saved):
    loaded = tether.load(saved.folder / "policy.safetensors")
    np.testing.assert_array_equal(closed_loop(Lag(), loaded)[1], closed_loop(Lag(), saved.policy)[1])
    assert str(loaded.gains) == str(saved.policy.gains)


def test_eval_of_a_run_knows_the_costs_that_track_defines(saved, tether_command):
    _, output, _ = tether_command("eval", saved.folder, "--episodes", 20, "--json")
    travels = [np.abs(np.diff(closed_loop(Lag(), saved.policy, seed)[1])).sum() for seed in range(40)]
    assert json.loads(output)["verdicts"]["travel"]["mean"] == pytest.approx(np.mean(travels), rel=0.4)


def test_the_report_draws_a_typical_episode_and_the_worst_beside_the_pid(saved, tether_command):
    typical, worst = traces_file.read(saved.folder)
    assert worst.episode_return == pytest.approx(saved.evaluation.returns.min())
    assert typical.episode_return == pytest.approx(np.median(saved.evaluation.returns), rel=0.1)
    measurement, valve, *_ = worst.signals
    assert len(valve.values) == len(valve.baseline_values) == 60
    # The measurement is noisy, and is drawn before each step, where the reward comes after it.
    assert -np.abs(np.subtract(measurement.set_points, measurement.values)).sum() == pytest.approx(
        worst.episode_return, rel=0.1
    )
    tether_command("report", saved.folder)
    page = (saved.folder / "report.html").read_text()
    assert "A typical episode" in page and "The worst episode" in page


class CompiledController:
    def __init__(self, policy, folder):
        tether.export(policy, folder / "policy.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "policy.c", "-o", "policy.so", "-lm"], cwd=folder, check=True)
        self.library = ctypes.CDLL(str(folder / "policy.so"))
        self.memory_size = int(re.search(r"POLICY_MEMORY_SIZE (\d+)", (folder / "policy.h").read_text())[1])

    def reset(self):
        self.memory = np.zeros(self.memory_size, np.float32)

    def act(self, observation):
        action = np.zeros(1, np.float32)
        arrays = (array.ctypes.data_as(ctypes.c_void_p) for array in (observation, self.memory, action))
        assert self.library.policy_act(*arrays) == 0
        return action


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_the_exported_c_gives_the_same_trajectory_in_a_closed_loop(tmp_path):
    policy = trained().policy
    compiled = CompiledController(policy, tmp_path)
    # The second set-point is out of reach, so the valve saturates.
    for env in Lag(length=2000), Lag(length=200, set_point=55):
        np.testing.assert_allclose(closed_loop(env, compiled), closed_loop(env, policy), atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [tether.PPO(), tether.ReplayTRPO(critic_hidden=[16])])
def test_a_network_that_corrects_the_law_leaves_no_offset(algorithm):
    network = tether.Network(hidden=(8,))
    run = tether.train(Lag, algorithm, network=network, track=TRACK, start_from=PID, steps=6000, progress=False)
    assert run.evaluation.against.status != "worse"
    errors, _ = closed_loop(Lag(noise=0, length=800, set_point=40, load=3), run.policy)
    assert np.abs(errors[-100:].mean()) < 1e-2


@pytest.mark.slow
def test_a_law_is_fitted_to_a_log(tmp_path):
    tether.evaluate(PID, Lag, episodes=10, record=tmp_path / "log.csv")
    run = tether.train(Lag, STANDING_STILL, track=TRACK, logs=tmp_path / "log.csv", steps=5000, progress=False)
    assert run.policy.gains.proportional.item() == pytest.approx(0.6, rel=0.02)


@pytest.mark.slow
def test_a_run_can_start_from_a_trained_law(saved):
    run = tether.train(Lag, start_from=saved.folder, steps=5000, progress=False)
    assert run.evaluation.against.status != "worse"
    assert run.policy.gains.errors == ["obs[1] - obs[0]"]
    assert "travel" in run.evaluation.verdicts


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"track": {"obs[0]": "obs[7]"}}, r"obs\[7\]"),
        ({"track": {"obs[0] ** 2": "obs[1]"}}, "track"),
        ({"track": TRACK, "network": tether.Network(start_position=[140])}, "goes from 0 to 100"),
        ({"limits": [tether.Limit("overshoot", at_most=1, of="peak")]}, "which measurement follows which set-point"),
    ],
)
def test_a_mistake_is_named_before_training(settings, message):
    with pytest.raises(tether.TetherError, match=message):
        tether.train(Lag, steps=5000, progress=False, **settings)
