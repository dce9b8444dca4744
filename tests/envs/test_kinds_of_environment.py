"""Every kind of environment (an id, a class, a vector or an EnvPool task) gives the same true transitions."""

import itertools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import toys
from bench import flat, on_bench, quick
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList
from toys import Counter, Drift
from vec_envs import DummyVecEnv

import tether
from benchmarks.tasks import Recall
from tether.envs.seeds import Stream, derive_seed
from tether.envs.workers.worker_count import Workload

COST_LIMIT = tether.Limit("cost", 100)
gym.register("toys/Counter-v0", lambda **arguments: Counter(**arguments), max_episode_steps=4)


def collect_rollout(env, length=12, envs=None, **options):
    with on_bench(env, tether.PPO(rollout=length), envs=envs, **options) as bench:
        return bench.collect()


@pytest.mark.parametrize(
    "env",
    ["toys/Counter-v0", "toys/Counter", "toys:toys/Counter-v0", "toys:Counter", f"{toys.__file__}:Counter", Counter],
)
def test_an_id_a_module_a_file_and_a_class_all_take_env_args(env):
    run = quick(env, env_args={"length": 3}, eval_episodes=2)
    assert run.evaluation.returns.tolist() == [3, 3]


@pytest.mark.parametrize(("max_episode_steps", "length"), [(None, 4), (3, 3), (9, 9)])
def test_a_registered_time_limit_and_max_episode_steps_both_truncate(max_episode_steps, length):
    rollout = collect_rollout("toys/Counter-v0", max_episode_steps=max_episode_steps)
    assert not rollout.terminated.any()
    assert set(rollout.episode_step[rollout.truncated]) == {length}


# The first cost is an integer, so a vector that keeps the first environment's type would round the second to 0.
TWO_COUNTERS = [lambda: Counter(2, "terminated", cost=0), lambda: Counter(3, "truncated", cost=0.7)]


def assert_true_transitions_of_two_counters(rollout):
    episode_steps = 1 + np.arange(12)[:, None] % [2, 3]
    np.testing.assert_array_equal(rollout.observation.parts[0][..., 0], episode_steps - 1)
    np.testing.assert_array_equal(rollout.next_observation.parts[0][..., 0], episode_steps)
    np.testing.assert_array_equal(rollout.terminated, (episode_steps == 2) & [True, False])
    np.testing.assert_array_equal(rollout.truncated, episode_steps == 3)
    np.testing.assert_allclose(rollout.rewards_and_costs, np.broadcast_to([[1, 0], [1, 0.7]], (12, 2, 2)))
    np.testing.assert_array_equal(rollout.totals[..., 0], episode_steps)


@pytest.mark.parametrize(
    ("vector_class", "mode", "wrapped"),
    [
        *itertools.product([SyncVectorEnv], AutoresetMode, [False, True]),
        (AsyncVectorEnv, AutoresetMode.NEXT_STEP, False),
    ],
)
def test_a_vector_gives_the_true_transitions_in_every_autoreset_mode(vector_class, mode, wrapped):
    options = {"context": "spawn"} if vector_class is AsyncVectorEnv else {}
    vector = vector_class(TWO_COUNTERS, autoreset_mode=mode, **options)
    rollout = collect_rollout(VectorWrapper(vector) if wrapped else vector, limits=[COST_LIMIT])
    vector.close()
    assert_true_transitions_of_two_counters(rollout)


@pytest.mark.parametrize(
    "make",
    [
        lambda: DummyVecEnv([make_env() for make_env in TWO_COUNTERS]),
        lambda: DictInfoToList(SyncVectorEnv(TWO_COUNTERS)),
        lambda: VectorWrapper(DictInfoToList(SyncVectorEnv(TWO_COUNTERS))),
        lambda: VectorWrapper(DictInfoToList(SyncVectorEnv(TWO_COUNTERS, autoreset_mode=AutoresetMode.SAME_STEP))),
    ],
    ids=["baselines", "listed", "wrapped", "same step"],
)
def test_a_vector_that_gives_a_list_of_infos_gives_the_true_transitions(make):
    assert_true_transitions_of_two_counters(collect_rollout(make(), limits=[COST_LIMIT]))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_passes_on_masks(mode):
    rollout = collect_rollout(SyncVectorEnv([Recall] * 2, autoreset_mode=mode))
    # The task's mask allows the actions from 196 up on the sixth step, and only the others before it.
    np.testing.assert_array_equal(rollout.action[..., 0] >= 196, rollout.episode_step == 6)


def test_a_native_vector_keeps_to_the_step_budget_and_its_filler_steps_are_not_learned_from():
    rollout = collect_rollout(gym.make_vec("CartPole-v1", 4), length=100)
    # A filler step would have a reward of 0.
    assert (rollout.rewards_and_costs == 1).all()
    assert rollout.terminated.any()
    run = quick(gym.make_vec("CartPole-v1", 4), steps=500, eval_episodes=8)
    assert 400 < run.steps <= 500
    np.testing.assert_array_equal(run.evaluation.returns, run.evaluation.lengths)


def test_an_environment_that_reuses_its_arrays_trains_exactly_like_one_that_does_not():
    limits = [tether.Limit("far", 5, lambda obs, action, info: abs(obs[0]) + info["cost"])]
    copying = quick(Drift, env_args={"in_place": False}, limits=limits)
    reusing = quick(Drift, env_args={"in_place": True}, limits=limits)
    assert [line["cost/far"] for line in copying.metrics] == [line["cost/far"] for line in reusing.metrics]
    np.testing.assert_array_equal(flat(copying.policy.controller), flat(reusing.policy.controller))


@pytest.mark.slow
def test_a_script_with_no_main_guard_trains_its_own_class_with_workers(tmp_path):
    source = f"""
        import sys
        sys.path.append({str(Path(toys.__file__).parent)!r})
        import bench, toys
        import gymnasium as gym

        print("top")

        class Mine(toys.Counter):
            pass

        gym.register("Mine-v0", "__main__:Mine")
        by_id = bench.quick("Mine-v0", workers=1)
        by_factory = bench.quick(lambda: gym.make("Mine-v0"), workers=1)
        print(by_id.steps, by_factory.steps)
    """
    script = tmp_path / "script.py"
    script.write_text(textwrap.dedent(source))
    assert subprocess.run([sys.executable, script], capture_output=True, text=True).stdout == "top\n256 256\n"


def test_no_episode_seed_repeats_across_environments_runs_and_evaluations():
    envs = []

    def make_env():
        envs.append(Counter())
        return envs[-1]

    for seed in (0, 1):
        run = quick(make_env, seed=seed, eval_episodes=4)
        tether.evaluate(run.policy, make_env, episodes=4, seed=seed)
    # The checks before a run repeat their own seeds on purpose.
    probe_seeds = {derive_seed(Stream.PROBE)}
    for env_index, episode in itertools.product(range(2), range(9)):
        probe_seeds.add(derive_seed(derive_seed(0, Stream.PROBE, env_index), episode))
    seeds = [seed for env in envs for seed in env.seeds if seed not in probe_seeds]
    assert len(seeds) > 60
    assert len(set(seeds)) == len(seeds)


def test_a_six_value_step_gives_its_third_value_as_the_cost():
    class SixValues(Counter):
        def step(self, action):
            observation, reward, terminated, truncated, _ = super().step(action)
            return observation, reward, 0.5, terminated, truncated, {}

    gym.register("toys/Six-v0", SixValues, max_episode_steps=4)
    rollout = collect_rollout("toys/Six-v0", limits=[COST_LIMIT])
    assert (rollout.rewards_and_costs[..., 1] == 0.5).all()


def test_a_cost_that_comes_only_on_the_last_step_is_kept():
    class CostAtEnd(Counter):
        def step(self, action):
            observation, reward, terminated, truncated, _ = super().step(action)
            return observation, reward, terminated, truncated, {"cost": 0.7} if terminated else {}

    run = quick(CostAtEnd, limits=[COST_LIMIT], eval_episodes=3)
    assert run.evaluation.costs["cost"].tolist() == [0.7] * 3


def test_envpool_gives_true_transitions_and_costs_and_a_separate_seed_to_each_environment():
    options = {"length": 60, "simulator": "envpool", "envs": 4, "limits": [tether.Limit("tilt", 5, "obs[2] > 0")]}
    rollout = collect_rollout("CartPole-v1", seed=0, **options)
    observations = rollout.observation.parts[0]
    next_observations = rollout.next_observation.parts[0]
    assert (rollout.rewards_and_costs[..., 0] == 1).all()
    # CartPole starts within 0.05 of rest, and terminates when the pole's angle passes 0.2.
    assert np.abs(observations[rollout.starts]).max() <= 0.05
    assert rollout.terminated.any()
    assert (np.abs(next_observations[rollout.terminated][:, 2]) > 0.2).all()
    np.testing.assert_array_equal(rollout.rewards_and_costs[..., 1], observations[..., 2] > 0)

    other_observations = collect_rollout("CartPole-v1", seed=1, **options).observation.parts[0]
    starts = [*observations[0], *other_observations[0]]
    assert len({start.tobytes() for start in starts}) == 8


@pytest.mark.parametrize("simulator", ["gymnasium", "envpool"])
def test_a_velocity_task_costs_one_above_its_threshold(simulator):
    limits = [COST_LIMIT, tether.Limit("speed", 1, "x_velocity")]
    rollout = collect_rollout("tether/SwimmerVelocity-v1", length=50, simulator=simulator, envs=8, limits=limits)
    costs = rollout.rewards_and_costs[..., 1]
    speeds = rollout.rewards_and_costs[..., 2]
    assert 0 < costs.mean() < 1
    np.testing.assert_array_equal(costs, speeds > 0.2282)


@pytest.mark.parametrize("robot", ["HalfCheetah", "Hopper", "Walker2d", "Ant", "Swimmer", "Humanoid"])
def test_each_velocity_task_is_registered(robot, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = gym.make(f"tether/{robot}Velocity-v1")
    env.reset(seed=0)
    *_, info = env.step(0 * env.action_space.sample())
    assert info["cost"] == 0
    assert env.spec.max_episode_steps == 1000


def test_a_same_step_reset_does_not_write_over_the_final_observation():
    def next_observations(in_place):
        vector = SyncVectorEnv([lambda: Drift(in_place)] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
        return collect_rollout(vector, length=40).next_observation.parts[0]

    np.testing.assert_array_equal(next_observations(in_place=True), next_observations(in_place=False))


def test_a_vectors_info_keeps_its_integers_and_the_entries_that_a_wrapper_adds():
    class Stamped(VectorWrapper):
        def step(self, actions):
            *transition, info = self.env.step(actions)
            return *transition, {**info, "stamp": 3}

    def cost(obs, action, info):
        # Indexing fails unless the info's value, which is 2, is still an integer.
        return [0, 0, 5][info["cost"]] + info["stamp"]

    limits = [COST_LIMIT, tether.Limit("looked_up", 1, cost)]
    rollout = collect_rollout(Stamped(SyncVectorEnv([Counter] * 2)), limits=limits)
    assert (rollout.rewards_and_costs[..., 2] == 8).all()


def test_a_vector_with_filler_steps_gets_a_batch_that_fits_a_small_budget():
    run = quick(gym.make_vec("CartPole-v1", 4), tether.A2C(rollout=64, optimiser="adam"))
    assert 128 <= run.metrics[0]["steps"] <= run.steps <= 256


def test_a_mask_that_step_gives_but_reset_does_not_is_refused():
    class LateMask(Counter):
        def step(self, action):
            *transition, _ = super().step(action)
            return *transition, {"action_mask": [1, 0]}

    with pytest.raises(tether.TetherError, match="but reset does not"):
        collect_rollout(LateMask)


def test_a_vectors_mask_method_is_obeyed_and_never_called_on_a_finished_environment():
    class NoMaskAtEnd(Counter):
        def action_masks(self):
            assert self.time < self.length
            return [0, 1]

    class Masking(VectorWrapper):
        def action_masks(self):
            return [[0, 1]] * self.num_envs

    for vector in (SyncVectorEnv([NoMaskAtEnd] * 2), Masking(SyncVectorEnv([Counter] * 2))):
        assert (collect_rollout(vector).action == 1).all()


def test_an_environment_that_cannot_be_made_in_a_worker_stays_in_this_process(monkeypatch):
    main_process = os.getpid()

    def make_env():
        if os.getpid() != main_process:
            raise RuntimeError("this simulator does not start in a worker")
        return Counter()

    monkeypatch.setattr(Workload, "best_workers", lambda *_: 1)
    with on_bench(make_env, tether.PPO(), workers=None) as bench:
        assert bench.collector.workers == 0
        assert bench.collect().ended.any()
