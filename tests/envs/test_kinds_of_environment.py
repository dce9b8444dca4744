"""Every form of environment gives the same real transitions."""

import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import toys
from bench import flat, on_bench, quick
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from toys import Counter, Drift

import tether
from benchmarks.tasks import Recall
from tether.envs.seeds import Stream, derive
from tether.envs.workers.worker_count import Workload

COST = [tether.Limit("cost", 100)]
gym.register("toys/Counter-v0", lambda **arguments: Counter(**arguments), max_episode_steps=4)


def rollout_of(env, length=12, **options):
    with on_bench(env, tether.PPO(rollout=length), **{"envs": None, **options}) as bench:
        return bench.collect()


@pytest.mark.parametrize(
    "env",
    ["toys/Counter-v0", "toys/Counter", "toys:toys/Counter-v0", "toys:Counter", f"{toys.__file__}:Counter", Counter],
)
def test_named_forms_take_arguments(env):
    run = quick(env, env_args={"length": 3}, eval_episodes=2)
    assert run.evaluation.returns.tolist() == [3, 3]


def test_a_registered_time_limit_and_a_cap_both_truncate():
    for cap, length in ((None, 4), (3, 3), (9, 9)):
        rollout = rollout_of("toys/Counter-v0", max_episode_steps=cap)
        assert not rollout.terminated.any() and set(rollout.episode_step[rollout.truncated]) == {length}


VECTORS = [(SyncVectorEnv, mode, wrapped) for mode in AutoresetMode for wrapped in (False, True)]


@pytest.mark.parametrize(("kind", "mode", "wrapped"), [*VECTORS, (AsyncVectorEnv, AutoresetMode.NEXT_STEP, False)])
def test_a_vector_gives_the_same_real_transitions_in_every_autoreset_mode(kind, mode, wrapped):
    options = {"context": "spawn"} if kind is AsyncVectorEnv else {}
    vector = kind([lambda: Counter(2, cost=0), lambda: Counter(3, "truncated", 0.7)], autoreset_mode=mode, **options)
    rollout = rollout_of(VectorWrapper(vector) if wrapped else vector, limits=COST)
    vector.close()
    ages = np.stack([np.arange(12) % 2, np.arange(12) % 3], 1) + 1
    np.testing.assert_array_equal(rollout.observation.parts[0][..., 0], ages - 1)
    np.testing.assert_array_equal(rollout.next_observation.parts[0][..., 0], ages)
    np.testing.assert_array_equal(rollout.terminated, (ages == 2) & [True, False])
    np.testing.assert_array_equal(rollout.truncated, ages == 3)
    np.testing.assert_allclose(rollout.rewards_and_costs, np.broadcast_to([[1, 0], [1, 0.7]], (12, 2, 2)))
    np.testing.assert_array_equal(rollout.totals[..., 0], ages)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_passes_on_masks(mode):
    rollout = rollout_of(SyncVectorEnv([Recall] * 2, autoreset_mode=mode))
    np.testing.assert_array_equal(rollout.action[..., 0] >= 196, rollout.episode_step == 6)


def test_a_native_vector_never_overspends_and_learns_from_no_filler():
    rollout = rollout_of(gym.make_vec("CartPole-v1", 4), 100)
    assert (rollout.rewards_and_costs == 1).all() and rollout.terminated.any()
    run = quick(gym.make_vec("CartPole-v1", 4), steps=500, eval_episodes=8)
    assert 400 < run.steps <= 500
    np.testing.assert_array_equal(run.evaluation.returns, run.evaluation.lengths)


def test_an_environment_that_reuses_its_arrays_trains_like_its_twin():
    limits = [tether.Limit("far", 5, lambda obs, action, info: abs(obs[0]) + info["cost"])]
    runs = [quick(Drift, env_args={"in_place": in_place}, limits=limits) for in_place in (False, True)]
    assert [line["cost/far"] for line in runs[0].metrics] == [line["cost/far"] for line in runs[1].metrics]
    np.testing.assert_array_equal(*(flat(run.policy.controller) for run in runs))


@pytest.mark.slow
def test_a_script_with_no_main_guard_trains_its_own_class_with_workers(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"import sys; sys.path.append({str(Path(toys.__file__).parent)!r})\n"
        "import bench, toys\nprint('top')\nclass Mine(toys.Counter): pass\n"
        "import gymnasium as gym\ngym.register('Mine-v0', '__main__:Mine')\n"
        "print(*(bench.quick(env, workers=1).steps for env in ('Mine-v0', lambda: gym.make('Mine-v0'))))"
    )
    assert subprocess.run([sys.executable, script], capture_output=True, text=True).stdout == "top\n256 256\n"


def test_every_copy_of_every_seed_and_evaluation_has_a_stream_of_its_own():
    made = []

    def make():
        made.append(Counter())
        return made[-1]

    for seed in (0, 1):
        run = quick(make, seed=seed, eval_episodes=4)
        tether.evaluate(run.policy, make, episodes=4, seed=seed)
    probes = {derive(Stream.PROBE), *(derive(derive(0, Stream.PROBE, copy), n) for copy in (0, 1) for n in range(9))}
    seeds = [seed for env in made for seed in env.seeds if seed not in probes]
    assert len(seeds) > 60 and len(set(seeds)) == len(seeds)


def test_a_six_value_step_gives_its_third_value_as_the_cost():
    class Six(Counter):
        def step(self, action):
            observation, reward, *flags, _ = super().step(action)
            return observation, reward, 0.5, *flags, {}

    gym.register("toys/Six-v0", Six, max_episode_steps=4)
    assert (rollout_of("toys/Six-v0", limits=COST).rewards_and_costs[..., 1] == 0.5).all()


def test_a_cost_that_comes_only_on_the_last_step_is_kept():
    class Last(Counter):
        def step(self, action):
            *rest, _ = super().step(action)
            return *rest, {"cost": 0.7} if rest[2] else {}

    run = quick(Last, limits=COST, eval_episodes=3)
    assert run.evaluation.costs["cost"].tolist() == [0.7] * 3


def test_envpool_has_no_filler_steps_separate_seeds_and_costs():
    limits = [tether.Limit("tilt", 5, "obs[2] > 0")]
    first, second = (rollout_of("CartPole-v1", 60, simulator="envpool", envs=4, seed=s, limits=limits) for s in (0, 1))
    before, after = first.observation.parts[0], first.next_observation.parts[0]
    assert (first.rewards_and_costs[..., 0] == 1).all() and np.abs(before[first.starts]).max() <= 0.05
    assert (np.abs(after[first.terminated][:, 2]) > 0.2).all() and first.terminated.any()
    np.testing.assert_array_equal(first.rewards_and_costs[..., 1], before[..., 2] > 0)
    assert len({row.tobytes() for rollout in (first, second) for row in rollout.observation.parts[0][0]}) == 8


@pytest.mark.parametrize("simulator", ["gymnasium", "envpool"])
def test_a_velocity_task_costs_one_above_its_threshold(simulator):
    limits = [*COST, tether.Limit("speed", 1, "x_velocity")]
    rewards_and_costs = rollout_of(
        "tether/SwimmerVelocity-v1", 50, simulator=simulator, envs=8, limits=limits
    ).rewards_and_costs
    assert 0 < rewards_and_costs[..., 1].mean() < 1
    np.testing.assert_array_equal(rewards_and_costs[..., 1], rewards_and_costs[..., 2] > 0.2282)


@pytest.mark.parametrize("robot", ["HalfCheetah", "Hopper", "Walker2d", "Ant", "Swimmer", "Humanoid"])
def test_each_velocity_task_is_registered(robot, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = gym.make(f"tether/{robot}Velocity-v1")
    env.reset(seed=0)
    assert env.step(0 * env.action_space.sample())[4]["cost"] == 0 and env.spec.max_episode_steps == 1000


def test_a_vector_keeps_final_observations_whole_numbers_and_entries_of_its_own():
    class Stamped(VectorWrapper):
        def step(self, actions):
            *rest, info = self.env.step(actions)
            return *rest, {**info, "stamp": 3}

    def make(in_place):
        return SyncVectorEnv([lambda: Drift(in_place)] * 2, autoreset_mode=AutoresetMode.SAME_STEP)

    reused, copied = (rollout_of(make(in_place), 40).next_observation.parts[0] for in_place in (True, False))
    np.testing.assert_array_equal(reused, copied)
    limits = [*COST, tether.Limit("looked_up", 1, lambda obs, action, info: [0, 0, 5][info["cost"]] + info["stamp"])]
    assert (rollout_of(Stamped(SyncVectorEnv([Counter] * 2)), limits=limits).rewards_and_costs[..., 2] == 8).all()


def test_a_drifting_vector_gets_a_batch_that_fits_a_small_budget():
    run = quick(gym.make_vec("CartPole-v1", 4), tether.A2C(rollout=64, optimiser="adam"))
    assert 128 <= run.metrics[0]["steps"] <= run.steps <= 256


def test_masks_are_never_ignored_nor_asked_of_a_finished_copy():
    class Late(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"action_mask": [1, 0]}

    class Touchy(Counter):
        def action_masks(self):
            assert self.time < self.length
            return [0, 1]

    class Masking(VectorWrapper):
        def action_masks(self):
            return [[0, 1]] * self.num_envs

    with pytest.raises(tether.TetherError, match="but reset does not"):
        rollout_of(Late)
    for vector in (SyncVectorEnv([Touchy] * 2), Masking(SyncVectorEnv([Counter] * 2))):
        assert (rollout_of(vector).action == 1).all()


def test_an_environment_that_cannot_be_made_in_a_worker_stays_in_this_process(monkeypatch):
    here = os.getpid()
    monkeypatch.setattr(Workload, "best_workers", lambda *_: 1)
    with on_bench(lambda: Counter() if os.getpid() == here else 1 / 0, tether.PPO(), workers=None) as bench:
        assert bench.collector.workers == 0 and bench.collect().ended.any()
