"""A guard keeps a limit in every step of a run, and acts alike in training, in `policy.act` and in each export."""

import ctypes
import json
import shutil
import subprocess
import warnings

import gymnasium as gym
import numpy as np
import pytest
from bench import SMALL, flat, on_bench, quick, shaken

import tether
from benchmarks import cortex_m4

needs_c = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
SPILL = tether.Limit("spill", at_most=0, cost="level > 1.3")
WHEN, UNTIL = "obs[0] > 1", "obs[0] < 0.8"


class Tank(gym.Env):
    """The level rises by at most 0.2 a step. The best level is 1.2, and it spills above 1.3."""

    observation_space = gym.spaces.Box(-10, 10, (2,))
    action_space = gym.spaces.Box(0, 2, (1,))
    steps = []  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.target = self.np_random.uniform([0.5, 0.6], [1.1, 1.2])
        self.time = 0
        return np.float32([self.level, self.target]), {}

    def step(self, action):
        Tank.steps.append((np.float32(self.level), float(action[0]), self.time))
        self.level = max(self.level + 0.15 * (float(action[0]) - 0.7), 0)
        self.time += 1
        observation = np.float32([self.level, self.target])
        return observation, -abs(self.level - self.target), False, self.time == 30, {"level": self.level}


class Closing:
    """It closes the valve by halves, from where the policy left it, and always to under 0.5."""

    def reset(self, previous_action):
        self.position = 0.0 if previous_action is None else float(previous_action[0])

    def act(self, observation):
        self.position = min(self.position / 2, 0.4 + 0.01 * float(observation[1]))
        return np.float32([self.position])


class PI:
    def reset(self):
        self.integral = 0.7

    def act(self, observation):
        error = observation[1] - observation[0]
        self.integral += 0.1 * error
        return np.float32([np.clip(self.integral + 2 * error, 0, 2)])


def guard(fallback):
    return tether.Guard(when=WHEN, until=UNTIL, fallback=fallback)


def by_hand(observations):
    """Which steps a guard with hysteresis takes."""
    is_acting = False
    for observation in observations:
        is_acting = observation[0] > 1 or (is_acting and not observation[0] < 0.8)
        yield is_acting


def eager(policy):
    """The policy with a network that opens the valve wide."""
    actor = policy.controller.actor.with_output_shift(np.float32([0.8]))
    return policy.replaced(controller=type(policy.controller)(**vars(policy.controller) | {"actor": actor}))


def trajectory(act, seed=0):
    env = Tank()
    observation, _ = env.reset(seed=seed)
    rows = []
    for _ in range(30):
        action = act(observation)
        rows.append([*observation, *action])
        observation, *_ = env.step(action)
    return np.array(rows)


@pytest.mark.parametrize(
    "arguments",
    [
        {"guard": guard(0.25)},
        {"guard": guard(Closing), "network": tether.Network(hidden=(8,), history=2)},
        pytest.param(
            {"guard": guard(Closing()), "algorithm": tether.ReplayTRPO(), "start_from": lambda _: [2.0]},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {
                "guard": guard(Closing),
                "track": {"obs[0]": "obs[1]"},
                "start_from": PI,
                "steps": 6000,
                "network": None,
                "algorithm": None,
            },
            marks=pytest.mark.slow,
        ),
    ],
    ids=["constant", "class", "imitation", "linear law"],
)
def test_every_step_of_a_run_goes_through_the_guard(arguments, tmp_path):
    Tank.steps.clear()
    defaults = {"algorithm": tether.PPO(), "steps": 2048, "network": SMALL, "workers": 0, "eval_episodes": 30}
    run = tether.train(Tank, limits=[SPILL], out=tmp_path / "run", **defaults | arguments)
    levels, actions, _ = np.transpose(Tank.steps)
    assert (levels > 1).sum() > 100
    assert actions[levels > 1].max() < 0.5
    assert levels.max() < 1.3
    assert run.overspent["spill"].broken == 0
    assert "guard's fallback" in run.evaluation.verdicts["spill"].message
    assert 0 < run.evaluation.guard.step_share < run.evaluation.guard.episode_share
    assert max(line["guard_share"] for line in run.metrics) > 0


def test_the_fallback_has_control_from_when_until_until_and_the_evaluation_counts_those_steps():
    policy = eager(quick(Tank, guard=guard("clip(0.5 * (obs[1] - obs[0]), 0, 0.3)")).policy)
    rows = trajectory(policy.act)
    is_acting = np.array([*by_hand(rows)])
    assert (is_acting & (rows[:, 0] < 1)).any()
    np.testing.assert_allclose(
        rows[is_acting, 2], np.clip(0.5 * (rows[:, 1] - rows[:, 0]), 0, 0.3)[is_acting], atol=1e-6
    )
    assert rows[~is_acting, 2].min() > 1

    Tank.steps.clear()
    evaluation = tether.evaluate(policy, Tank, episodes=5, envs=1)
    episodes = np.reshape(Tank.steps[-150:], (5, 30, 3))
    assert evaluation.guard.step_share == pytest.approx(np.mean([[*by_hand(episode)] for episode in episodes]))


def test_an_algorithm_sees_the_applied_action_in_the_history_and_whether_the_guard_acted():
    network = tether.Network(hidden=(8,), history=1, guard=WHEN, guard_until=UNTIL)
    with on_bench(Tank, tether.PPO(rollout=30), network=network, fallback=Closing) as bench:
        rollout = bench.collect()
        controller = bench.state.explorer.controller
    seen, next_seen, _ = controller.network_inputs(
        rollout.observation, rollout.next_observation, rollout.memory, rollout.action, rollout.applied_action
    )
    observations = np.asarray(rollout.observation.parts[0])
    is_acting = np.transpose([[*by_hand(observations[:, env])] for env in range(4)])
    level_changes = (rollout.next_observation.parts[0] - observations)[..., 0]
    really_applied = level_changes / 0.15 + 0.7 - 1
    is_above_floor = rollout.next_observation.parts[0][..., 0] > 0

    assert is_acting.any()
    np.testing.assert_array_equal(seen.parts[-1][..., 0], is_acting)
    for recorded in (rollout.applied_action[..., 0], next_seen.parts[1][..., -1]):
        np.testing.assert_allclose(recorded[is_above_floor], really_applied[is_above_floor], atol=1e-4)
    np.testing.assert_allclose(seen.parts[1][1:], next_seen.parts[1][:-1], atol=1e-6)


@pytest.mark.slow
def test_a_linear_law_takes_control_back_from_where_the_fallback_left_the_valve():
    run = tether.train(Tank, guard=guard(0.25), track={"obs[0]": "obs[1]"}, start_from=PI, steps=6000, eval_episodes=0)
    law = run.policy.controller.law
    policy = run.policy.replaced(
        controller=run.policy.controller.with_law(
            type(law)(**vars(law) | {"change_weights": 0 * law.change_weights, "move_weights": 0 * law.move_weights})
        )
    )
    for observation in [[0.7, 1.2]] * 30 + [[1.1, 0.7]] * 3:
        action = policy.act(np.float32(observation))
    assert policy.guard_acted
    assert action == pytest.approx([0.25])
    # With no error and only integral action, a bumpless law holds the valve where it is.
    assert policy.act(np.float32([0.7, 0.7])) == pytest.approx([0.25], abs=1e-5)
    assert not policy.guard_acted


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [tether.PPO(), tether.ReplayTRPO(), tether.CMAES()], ids=lambda each: each.name)
def test_the_policy_learns_not_to_lean_on_the_guard(algorithm):
    """The target is beyond the guard, so the best return comes from bouncing off it, in most of the steps."""

    class HighTarget(Tank):
        def reset(self, **options):
            super().reset(**options)
            self.target = 1.2
            return np.float32([self.level, self.target]), {}

    gentle = tether.Guard(when="obs[0] > 1.1", fallback=0.6)
    steps = 10_000 if algorithm.name == "replay-trpo" else 60_000
    evaluation = tether.train(HighTarget, algorithm, guard=gentle, steps=steps, workers=0).evaluation
    assert evaluation.guard.step_share < 0.05
    # Leaving the level where it starts would give -12.
    assert evaluation.mean_return > -9


@needs_c
@pytest.mark.parametrize("fallback", ["0.5 * previous_action[0] * (obs[0] > 0.9)", Closing], ids=["expression", "own"])
def test_the_c_and_the_onnx_model_give_the_trajectory_of_policy_act_through_hand_overs(fallback, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    policy = eager(quick(Tank, guard=guard(fallback), network=tether.Network(hidden=(8,), history=3)).policy)
    policy = policy.replaced(
        controller=type(policy.controller)(
            **vars(policy.controller) | {"actor": shaken(policy.controller.actor, size=0.1)}
        )
    )
    expected = trajectory(policy.act)
    is_acting = np.array([*by_hand(expected)])
    assert np.abs(np.diff(is_acting.astype(int))).sum() > 2

    tether.export(policy, tmp_path / "policy.c")
    tether.export(policy, tmp_path / "policy.onnx")
    flags = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, "policy.c", "-o", "policy.so", "-lm"], cwd=tmp_path, check=True)
    library = ctypes.CDLL(str(tmp_path / "policy.so"))
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")

    def in_c(observation, memory):
        action = np.zeros(1, np.float32)
        status = library.policy_act(observation.ctypes, memory.ctypes, action.ctypes)
        assert status in (0, 4)
        return action, status == 4

    def in_onnx(observation, memory):
        action, next_memory, _, acts = session.run(None, {"observation": observation[None], "memory": memory[None]})
        memory[:] = next_memory[0]
        return action[0], acts[0] and fallback is Closing

    for step in (in_c, in_onnx):
        memory = np.zeros_like(policy.memory)
        own = Closing()
        last = {"action": None, "was_own": False}

        def act(observation, step=step, memory=memory, own=own, last=last):
            action, is_own = step(observation, memory)
            if is_own:
                if not last["was_own"]:
                    own.reset(last["action"])
                action = own.act(observation)
                if step is in_c:
                    library.policy_applied(action.ctypes, memory.ctypes)
                else:
                    memory[2:3] = action
            last.update(action=action, was_own=is_own)
            return action

        np.testing.assert_allclose(trajectory(act), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(not cortex_m4.IS_INSTALLED, reason="there is no compiler or no emulator for a Cortex-M4")
def test_an_emulated_cortex_m4_acts_as_policy_act_does_through_hand_overs(tmp_path):
    policy = eager(quick(Tank, guard=guard(0.25), network=tether.Network(hidden=(32, 32), history=3)).policy)
    expected = trajectory(policy.act)
    assert np.abs(np.diff(np.array([*by_hand(expected)], int))).sum() > 2

    tether.export(policy, tmp_path / "policy.c")
    steps = cortex_m4.emulate(tmp_path, expected[:, :2])
    assert not steps.statuses.any()
    np.testing.assert_allclose(steps.actions, expected[:, 2:], atol=1e-4)
    # Each weight takes at least a load and a multiplication.
    assert steps.instructions.min() > 2 * 32 * 32


def test_a_fallback_of_your_own_is_asked_for_by_name_and_another_loses_the_verdicts(tmp_path):
    run = quick(Tank, guard=guard(Closing), limits=[SPILL], eval_episodes=5, out=tmp_path / "run")
    with pytest.raises(tether.TetherError, match="hands over to 'Closing'"):
        tether.load(tmp_path / "run")
    with pytest.raises(tether.TetherError, match="hands over to 'Closing'"):
        tether.evaluate(tmp_path / "run", Tank)

    loaded = tether.load(tmp_path / "run", fallback=Closing())
    assert loaded.verdicts == run.policy.verdicts != {}
    np.testing.assert_array_equal(trajectory(loaded.act), trajectory(run.policy.act))
    with pytest.warns(UserWarning, match="does not act as Closing did"):
        assert tether.load(tmp_path / "run", fallback=lambda observation: [2.0]).verdicts == {}


@pytest.mark.parametrize(
    ("when", "fallback", "message"),
    [
        (WHEN, 1.2, 'fallback 1.2 does not keep the limit "spill"'),
        ("obs[0] > 1.6", 0, 'too late for the limit "spill"'),
    ],
)
def test_a_guard_that_cannot_keep_a_limit_is_reported_before_training(when, fallback, message):
    with pytest.warns(UserWarning, match=message):
        quick(
            Tank,
            guard=tether.Guard(when=when, fallback=fallback),
            limits=[SPILL],
            steps=10_000,
            callback=lambda _: True,
        )


def counting():
    calls = []

    def act(observation):
        calls.append(observation)
        return [1 / len(calls)]

    return act


@pytest.mark.parametrize(
    ("when", "fallback", "message"),
    [
        ("level > 1", 0, "cannot see level, only the observation: obs.0., obs.1."),
        ("action[0] > 1", 0, "cannot see action"),
        ("obs > 1", 0, "not one number"),
        ("obs[2] > 1", 0, "Index 2 is out of range"),
        (WHEN, [0, 1], "gives 2 numbers, and an action has 1"),
        (WHEN, lambda observation, info: [0], "reads info"),
        (WHEN, counting(), "closure or a global"),
        (lambda observation: True, 0, "must be an expression"),
    ],
)
def test_a_guard_that_could_not_be_deployed_is_refused(when, fallback, message):
    with pytest.raises(tether.TetherError, match=message):
        quick(Tank, guard=tether.Guard(when=when, fallback=fallback), steps=1024)


def test_a_trained_policy_can_be_given_a_guard_and_acts_as_before_elsewhere():
    bare = quick(Tank, network=tether.Network(hidden=(8,), history=2)).policy
    never = tether.Guard(when="obs[0] > 50", fallback=0)
    guarded = quick(Tank, start_from=bare, guard=never, network=None, callback=lambda _: True).policy
    assert guarded.network.guard
    np.testing.assert_allclose(trajectory(guarded.act), trajectory(bare.act), atol=0.02)


def test_a_discrete_action_is_guarded():
    toward_the_lean = tether.Guard(when="abs(obs[2] + 0.5 * obs[3]) > 0.02", fallback="obs[2] + 0.5 * obs[3] > 0")
    assert quick("CartPole-v1", guard=toward_the_lean, eval_episodes=3).evaluation.mean_return > 150


@pytest.mark.slow
@pytest.mark.parametrize("fallback", [0.25, Closing], ids=["expression", "own"])
def test_workers_and_resuming_change_nothing(fallback, tmp_path):
    arguments = {"guard": guard(fallback), "network": tether.Network(hidden=(8,), history=2), "steps": 1024}
    whole = quick(Tank, **arguments)
    quick(Tank, workers=1, out=tmp_path / "run", callback=lambda line: line["update"] == 5, **arguments)
    resumed = tether.resume(tmp_path / "run", env=Tank, guard=guard(fallback))
    np.testing.assert_array_equal(flat(resumed.policy.controller), flat(whole.policy.controller))
    assert resumed.policy.input_range == whole.policy.input_range


PLANT = """
import tether

plant = tether.Plant(
    lambda v: {"level": 0.15 * (v.pump - 0.7)},
    dt=1,
    duration=30,
    states={"level": (0.5, 1)},
    inputs={"pump": (0, 2)},
    signals={"target": (0.6, 1.25)},
    observe=["level", "target"],
    noise={"level": 0.002},
    reward="-abs(level - target)",
)


def shut(observation):
    return [0.0]
"""


@pytest.mark.slow
def test_on_a_plant_the_guard_reads_names_and_gradients_learn_to_stay_clear_of_it(tmp_path, tether_command):
    (tmp_path / "tank.py").write_text(PLANT)
    flags = ["--guard", "level > 1.1", "--fallback", "clip(2 * (1.1 - level) + 0.6, 0, 2)", "--steps", "1M"]
    limit = ["--cost", "spill=level>1.3", "--limit", "spill=never"]
    status, printed, _ = tether_command("train", f"{tmp_path}/tank.py:plant", *flags, *limit, "--out", tmp_path / "run")
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (status, summary["algo"], summary["overspent"]["spill"]["broken"]) == (0, "model-gradient", 0)
    assert "spill: met" in printed
    assert "guard: " in printed
    assert summary["evaluation"]["guard"]["step_share"] < 0.01
    assert summary["evaluation"]["mean_return"] > -1.5
    assert tether_command("report", tmp_path / "run")[0] == 0
    assert "had control in" in (tmp_path / "run/report.html").read_text()
    pytest.importorskip("fmpy")
    assert tether_command("export", tmp_path / "run", "--fmu", tmp_path / "policy.fmu", "--require-met")[0] == 0


def test_the_commands_find_a_fallback_that_is_a_file(tmp_path, tether_command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tank.py").write_text(PLANT)
    flags = ["--guard", "level > 0.8", "--guard-until", "level < 0.7", "--fallback", "tank.py:shut", "--algo", "ppo"]
    assert tether_command("train", "tank.py:plant", *flags, "--steps", "256", "--out", "run")[0] == 0
    assert tether_command("resume", "run", "--steps", "512")[0] == 0
    assert "the fallback shut acted" in tether_command("eval", "run")[1]
    assert "POLICY_FALLBACK" in tether_command("export", "run", "--c", "policy.c")[1]
    assert str(tmp_path).encode() not in (tmp_path / "run/policy.safetensors").read_bytes()

    shutil.copy("run/policy.safetensors", "alone.safetensors")
    status, _, error = tether_command("eval", "alone.safetensors", "--env", "tank.py:plant")
    assert status == 2
    assert "hands over to 'shut'" in error
    assert tether_command("eval", "alone.safetensors", "--env", "tank.py:plant", "--fallback", "tank.py:shut")[0] == 0


@pytest.mark.parametrize("reading", [850, -9999])
def test_a_reading_far_outside_training_is_noticed_and_a_guard_hands_over(reading, tmp_path):
    bare = quick(Tank, out=tmp_path / "run").policy
    guarded = quick(Tank, guard=tether.Guard(when="obs[0] > 1000", fallback=0.25)).policy
    usual, far = np.float32([1, 1.4]), np.float32([1, reading])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        bare.act(usual)
    with pytest.warns(UserWarning, match=rf"obs\[1\] is {reading}, which is far outside"):
        assert 0 <= tether.load(tmp_path / "run").act(far) <= 2
    with pytest.warns(UserWarning, match="The guard hands over"):
        assert guarded.act(far) == pytest.approx([0.25])

    onnxruntime = pytest.importorskip("onnxruntime")
    tether.export(bare, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert session.run(["outside_training"], {"observation": np.stack([usual, far])})[0].tolist() == [False, True]
    if shutil.which("cc"):
        tether.export(bare, tmp_path / "policy.c")
        subprocess.run(["cc", "-shared", "-fPIC", "policy.c", "-o", "policy.so", "-lm"], cwd=tmp_path, check=True)
        library = ctypes.CDLL(str(tmp_path / "policy.so"))
        assert [library.policy_outside_training(each.ctypes) for each in (usual, far)] == [0, 1]
        assert library.policy_act(far.ctypes, np.zeros(1, np.float32).ctypes) == 0


def test_the_verdict_covers_the_hand_over_for_a_reading_far_outside_training():
    class Failing(Tank):
        def step(self, action):
            observation, *results = super().step(action)
            return np.float32([observation[0], -9999]), *results

    never = tether.Guard(when="obs[0] > 50", fallback=lambda observation: [0.7])
    evaluation = tether.evaluate(quick(Tank, guard=never).policy, Failing, episodes=3)
    assert evaluation.guard.step_share == pytest.approx(29 / 30)
