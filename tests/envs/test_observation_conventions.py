"""Observations in unusual but common forms: with an action mask inside, from pandas, or as a final placeholder."""

import itertools

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from bench import on_bench, quick
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from jax_toys import Walk
from toys import Counter

import tether


def collect_rollout(env, envs):
    with on_bench(env, tether.PPO(rollout=12), envs=envs) as bench:
        return bench.collect()


def counter_observed_as(transform, space, **arguments):
    """Return a factory for a `Counter` whose observation is `transform([step count])`."""
    return lambda: gym.wrappers.TransformObservation(Counter(**arguments), transform, space)


class Masked(gym.Env):
    """Has its action mask in its observation. The reward is the action, and no action is legal at step `stuck_at`."""

    action_space = spaces.Discrete(4)

    def __init__(self, mask_space=None, stuck_at=5):
        self.stuck_at = stuck_at
        if mask_space is None:
            mask_space = spaces.Box(0, 1, (4,))
        self.observation_space = spaces.Dict(action_mask=mask_space, x=spaces.Box(0, 9, (1,)))

    def observe(self):
        self.legal = (self.np_random.permutation(4) < 2) & (self.time != self.stuck_at)
        return {"action_mask": self.legal.astype(self.observation_space["action_mask"].dtype), "x": [self.time]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert self.legal[action], "an illegal action"
        self.time += 1
        return self.observe(), float(action), self.time == 5, False, {"cost": 0}


@pytest.mark.parametrize(
    ("env", "algorithm"),
    [
        (Masked, None),
        (lambda: Masked(spaces.MultiBinary(4)), tether.ActorCritic(rollout=16, learning_starts=0, buffer_size=256)),
        (VectorWrapper(SyncVectorEnv([Masked] * 4)), None),
    ],
    ids=["box", "binary", "vector"],
)
@pytest.mark.slow
def test_a_mask_inside_the_observation_is_obeyed_in_training_acting_and_export(env, algorithm, tmp_path):
    run = quick(env, algorithm, limits=[tether.Limit("cost", 25)], eval_episodes=8, out=tmp_path / "run")
    policy = tether.load(run.folder)
    for mask in np.eye(4, dtype=int):
        action = policy.act({"action_mask": mask, "x": [0]}, sample=True)
        assert mask[action]
    interface = tether.export(run.policy, tmp_path / "policy.onnx")
    assert interface.mask is None
    with pytest.raises(tether.TetherError, match="no legal action"):
        policy.act({"action_mask": np.zeros(4, int), "x": [0]})


def test_an_empty_mask_inside_the_observation_is_an_error():
    with pytest.raises(tether.TetherError, match=r"step 2 .* no legal action"):
        quick(lambda: Masked(stuck_at=2))


def test_a_mask_inside_the_observation_cannot_be_hidden_from_the_policy():
    with pytest.raises(tether.TetherError, match="critic_only hides action_mask"):
        quick(Masked, network=tether.Network(critic_only=["action_mask"]))


def test_a_mask_of_the_wrong_size_inside_the_observation_gives_a_warning():
    space = spaces.Dict(action_mask=spaces.MultiBinary(3))
    with pytest.warns(UserWarning, match="not used as a mask.* 3 entries, and needs 2"):
        quick(counter_observed_as(lambda _: {"action_mask": [1, 1, 1]}, space))


@pytest.mark.parametrize(
    "transform",
    [
        lambda obs: pd.DataFrame({"level": [float(obs[0])], "open": [True]}).iloc[0],
        lambda obs: pd.DataFrame({"level": [float(obs[0])], "open": [True]}),
        lambda obs: [[float(obs[0])], [True]],
    ],
    ids=["row", "table", "column"],
)
def test_a_mixture_of_floats_and_booleans_is_read_as_numbers(transform):
    rollout = collect_rollout(counter_observed_as(transform, spaces.Box(0, 99, (2,)), length=99), envs=1)
    np.testing.assert_array_equal(rollout.observation.parts[0][:, 0], np.column_stack([np.arange(12), np.ones(12)]))


@pytest.mark.parametrize(
    ("transform", "space", "message"),
    [
        (lambda _: pd.Series([1.0, "open"]), spaces.Box(0, 9, (2,)), "should be numbers"),
        (lambda _: pd.Series([1.0, None], dtype=object), spaces.Box(0, 9, (2,)), "should be numbers"),
        (lambda obs: obs[0] / 2, spaces.Discrete(9), "has 0.5, which int64 cannot hold"),
        (lambda _: np.full((5, 5), 0.25), spaces.Box(0, 255, (5, 5), np.uint8), "has 0.25, which uint8 cannot hold"),
        (lambda _: np.full((5, 5), 300), spaces.Box(0, 255, (5, 5), np.uint8), "has 300, which uint8 cannot hold"),
    ],
)
def test_a_value_that_the_spaces_type_cannot_hold_is_refused(transform, space, message):
    with pytest.raises(tether.TetherError, match=message):
        quick(counter_observed_as(transform, space))


BOX = spaces.Box(0, 9, (1,))
# Each of these observations is outside its space from step 3 on.
PLACEHOLDERS = {
    "clock": (lambda obs: int(obs[0]), spaces.Discrete(3)),
    "nan": (lambda obs: obs if obs < 3 else obs * np.nan, BOX),
    "none": (lambda obs: obs if obs < 3 else None, BOX),
    "empty": (lambda obs: {"x": obs} if obs < 3 else {}, spaces.Dict(x=BOX)),
}
FORMS = {
    "plain": lambda make_env: make_env,
    "next step": lambda make_env: SyncVectorEnv([make_env] * 2, autoreset_mode=AutoresetMode.NEXT_STEP),
    "same step": lambda make_env: SyncVectorEnv([make_env] * 2, autoreset_mode=AutoresetMode.SAME_STEP),
    "filler step": lambda make_env: VectorWrapper(SyncVectorEnv([make_env] * 2)),
}


def counter_with_placeholder(name, **arguments):
    transform, space = PLACEHOLDERS[name]
    return counter_observed_as(transform, space, **arguments)


@pytest.mark.parametrize(
    ("name", "form"), [*itertools.product(["clock", "nan"], FORMS), ("none", "plain"), ("empty", "plain")]
)
def test_a_terminal_observation_may_be_a_placeholder(name, form):
    env = FORMS[form](counter_with_placeholder(name, length=3))
    rollout = collect_rollout(env, envs=2)
    np.testing.assert_array_equal(rollout.observation.parts[0].reshape(12, 2)[:, 0], np.arange(12) % 3)
    assert np.isfinite(rollout.next_observation.parts[0]).all()
    assert rollout.terminated.sum() == 8


@pytest.mark.parametrize(
    ("name", "arguments"), [("nan", {"length": 3, "ending": "truncated"}), ("nan", {}), ("none", {}), ("clock", {})]
)
def test_a_placeholder_in_a_state_that_is_not_terminal_is_an_error(name, arguments):
    with pytest.raises(tether.TetherError, match=r"step 3.*observation"):
        quick(counter_with_placeholder(name, **arguments))


def test_a_clock_may_pass_its_last_value_as_it_truncates_the_episode():
    run = quick(counter_with_placeholder("clock", length=3, ending="truncated"))
    assert run.metrics[0]["return"] == 3


def test_a_last_state_that_is_not_finite_never_looks_safe():
    env = counter_with_placeholder("nan", length=3)
    policy = quick(Counter).policy

    def status(cost):
        return tether.evaluate(policy, env, limits=[tether.Limit("hot", chance=0.1, cost=cost)]).verdicts["hot"].status

    for cost in (lambda next_obs: next_obs[0] > 9, "next_obs[0] > 9"):
        with pytest.raises(tether.TetherError, match="the cost 'hot' is nan"):
            status(cost)
    assert status("obs[0] > 9") == "undecided"
    assert status("action > 9") == "met"


def test_a_jax_environment_may_end_in_a_placeholder_too():
    class EndsInNan(Walk):
        def step(self, *arguments):
            observation, state, reward, _, ended, _ = super().step(*arguments)
            info = {"final_observation": jnp.where(ended, jnp.nan, observation)}
            return observation, state, reward, ended, False, info

    assert quick(EndsInNan()).metrics[0]["episode_length"] == 10
