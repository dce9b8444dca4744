"""Other libraries' habits, and observations whose meaning is plain."""

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from bench import on_bench, quick
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList
from jax_toys import Walk
from toys import Counter

import tether

COST = [tether.Limit("cost", 25)]


def rollout_of(env, **options):
    with on_bench(env, tether.PPO(rollout=12), **{"envs": None, **options}) as bench:
        return bench.collect()


class Masked(gym.Env):
    """Has its mask in its observation. The highest legal action pays most."""

    action_space = spaces.Discrete(4)

    def __init__(self, space=None, stuck_at=5):
        self.stuck_at = stuck_at
        self.observation_space = spaces.Dict(action_mask=space or spaces.Box(0, 1, (4,)), x=spaces.Box(0, 9, (1,)))

    def show(self):
        self.legal = (self.np_random.permutation(4) < 2) & (self.time != self.stuck_at)
        return {"action_mask": self.legal.astype(self.observation_space["action_mask"].dtype), "x": [self.time]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show(), {}

    def step(self, action):
        assert self.legal[action], "an illegal action"
        self.time += 1
        return self.show(), float(action), self.time == 5, False, {"cost": 0}


@pytest.mark.parametrize(
    ("env", "rule"),
    [
        (Masked, None),
        (lambda: Masked(spaces.MultiBinary(4)), tether.ActorCritic(rollout=16, learning_starts=0, buffer_size=256)),
        (gym.vector.VectorWrapper(SyncVectorEnv([Masked] * 4)), None),
    ],
    ids=["box", "binary", "vector"],
)
@pytest.mark.slow
def test_a_mask_inside_the_observation_is_kept_in_training_acting_and_export(env, rule, tmp_path):
    run = quick(env, rule, limits=COST, eval_episodes=8, out=tmp_path / "run")
    policy, interface = tether.load(run.folder), tether.export(run.policy, tmp_path / "policy.onnx")
    for only in np.eye(4, dtype=int):
        assert only[policy.act({"action_mask": only, "x": [0]}, sample=True)]
    assert interface.mask is None
    with pytest.raises(tether.TetherError, match="no legal action"):
        policy.act({"action_mask": np.zeros(4, int), "x": [0]})


def test_such_a_mask_that_is_empty_or_of_the_wrong_size_is_named():
    with pytest.raises(tether.TetherError, match=r"step 2 .* no legal action"):
        quick(lambda: Masked(stuck_at=2))
    with pytest.raises(tether.TetherError, match="critic_only hides action_mask"):
        quick(Masked, network=tether.Network(critic_only=["action_mask"]))
    space = spaces.Dict(action_mask=spaces.MultiBinary(3))
    with pytest.warns(UserWarning, match="not used as a mask.* 3 entries, and needs 2"):
        quick(lambda: gym.wrappers.TransformObservation(Counter(), lambda _: {"action_mask": [1, 1, 1]}, space))


class VecEnv:
    """Keeps the contract of Stable-Baselines3's class of that name."""

    def __init__(self, envs):
        self.envs, self.num_envs, self.reset_infos = envs, len(envs), [{} for _ in envs]
        self.observation_space, self.action_space = envs[0].observation_space, envs[0].action_space

    def seed(self, seed):
        self.seeds = range(seed, seed + self.num_envs)

    def reset(self):
        return np.array([env.reset(seed=seed)[0] for env, seed in zip(self.envs, self.seeds, strict=True)])

    def step(self, actions):
        rows = []
        for env, action in zip(self.envs, actions, strict=True):
            observation, reward, terminated, truncated, info = env.step(action)
            info["TimeLimit.truncated"] = truncated and not terminated
            if terminated or truncated:
                info["terminal_observation"], observation = observation, env.reset()[0]
            rows.append((observation, reward, terminated or truncated, info))
        *columns, infos = zip(*rows, strict=True)
        return *map(np.array, columns), list(infos)

    step_wait = env_method = None


def counters():
    return [lambda: Counter(2, "terminated", 0), lambda: Counter(3, "truncated", 0.7)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: VecEnv([make() for make in counters()]),
        lambda: DictInfoToList(SyncVectorEnv(counters())),
        lambda: gym.vector.VectorWrapper(DictInfoToList(SyncVectorEnv(counters()))),
        lambda: gym.vector.VectorWrapper(
            DictInfoToList(SyncVectorEnv(counters(), autoreset_mode=AutoresetMode.SAME_STEP))
        ),
    ],
    ids=["baselines", "listed", "wrapped", "same step"],
)
def test_other_kinds_of_vector_give_the_true_transitions(make):
    rollout, ages = rollout_of(make(), limits=COST), 1 + np.arange(12)[:, None] % [2, 3]
    np.testing.assert_array_equal(rollout.next_observation.parts[0][..., 0], ages)
    np.testing.assert_array_equal(rollout.observation.parts[0][..., 0], ages - 1)
    np.testing.assert_array_equal(rollout.terminated, (ages == 2) & [True, False])
    np.testing.assert_array_equal(rollout.truncated, ages == 3)
    np.testing.assert_allclose(rollout.rewards_and_costs[..., 1], np.tile([0, 0.7], (12, 1)))


def test_baselines_normaliser_is_refused_by_name():
    class VecNormalize(VecEnv):
        def __init__(self, venv):
            vars(self).update(vars(venv), venv=venv, obs_rms=None, training=True, norm_obs=True, norm_reward=False)

    with pytest.raises(tether.TetherError, match="Remove VecNormalize"):
        quick(VecNormalize(VecEnv([Counter() for _ in range(4)])))


def showing(function, space, **arguments):
    return lambda: gym.wrappers.TransformObservation(Counter(**arguments), function, space)


@pytest.mark.parametrize(
    "show",
    [
        lambda x: pd.DataFrame({"level": [float(x[0])], "open": [True]}).iloc[0],
        lambda x: pd.DataFrame({"level": [float(x[0])], "open": [True]}),
        lambda x: [[float(x[0])], [True]],
    ],
    ids=["row", "table", "column"],
)
def test_a_row_of_floats_and_truths_is_its_numbers(show):
    seen = rollout_of(showing(show, spaces.Box(0, 99, (2,)), length=99), envs=1).observation.parts[0]
    np.testing.assert_array_equal(seen[:, 0], np.column_stack([np.arange(12), np.ones(12)]))


@pytest.mark.parametrize(
    ("show", "space", "message"),
    [
        (lambda x: pd.Series([1.0, "open"]), spaces.Box(0, 9, (2,)), "should be numbers"),
        (lambda x: pd.Series([1.0, None], dtype=object), spaces.Box(0, 9, (2,)), "should be numbers"),
        (lambda x: x[0] / 2, spaces.Discrete(9), "has 0.5, which int64 cannot hold"),
        (lambda x: np.full((5, 5), 0.25), spaces.Box(0, 255, (5, 5), np.uint8), "has 0.25, which uint8 cannot hold"),
        (lambda x: np.full((5, 5), 300), spaces.Box(0, 255, (5, 5), np.uint8), "has 300, which uint8 cannot hold"),
    ],
)
def test_what_would_be_read_as_another_number_is_refused(show, space, message):
    with pytest.raises(tether.TetherError, match=message):
        quick(showing(show, space))


BOX = spaces.Box(0, 9, (1,))
PLACEHOLDERS = {
    "clock": (lambda x: int(x[0]), spaces.Discrete(3)),
    "nan": (lambda x: x if x < 3 else x * np.nan, BOX),
    "none": (lambda x: x if x < 3 else None, BOX),
    "empty": (lambda x: {"x": x} if x < 3 else {}, spaces.Dict(x=BOX)),
}


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *((name, "plain") for name in PLACEHOLDERS),
        *((n, f) for n in ("clock", "nan") for f in ("next", "same", "drift")),
    ],
)
def test_a_terminal_observation_may_be_a_placeholder(name, form):
    make = showing(*PLACEHOLDERS[name], length=3)
    mode = AutoresetMode.SAME_STEP if form == "same" else AutoresetMode.NEXT_STEP
    env = make if form == "plain" else SyncVectorEnv([make] * 2, autoreset_mode=mode)
    rollout = rollout_of(gym.vector.VectorWrapper(env) if form == "drift" else env, envs=2)
    np.testing.assert_array_equal(rollout.observation.parts[0].reshape(12, 2)[:, 0], np.arange(12) % 3)
    assert np.isfinite(rollout.next_observation.parts[0]).all() and rollout.terminated.sum() == 8


def test_a_placeholder_anywhere_else_is_a_fault():
    for name, arguments in ("nan", {"length": 3, "ending": "truncated"}), ("nan", {}), ("none", {}), ("clock", {}):
        with pytest.raises(tether.TetherError, match=r"step 3.*observation"):
            quick(showing(*PLACEHOLDERS[name], **arguments))
    assert quick(showing(*PLACEHOLDERS["clock"], length=3, ending="truncated")).metrics[0]["return"] == 3


def test_a_last_state_that_is_not_finite_never_looks_safe():
    env, policy = showing(*PLACEHOLDERS["nan"], length=3), quick(Counter).policy

    def verdict(cost):
        return tether.evaluate(policy, env, limits=[tether.Limit("hot", chance=0.1, cost=cost)]).verdicts["hot"].status

    for cost in (lambda next_obs: next_obs[0] > 9), "next_obs[0] > 9":
        with pytest.raises(tether.TetherError, match="the cost 'hot' is nan"):
            verdict(cost)
    assert (verdict("obs[0] > 9"), verdict("action > 9")) == ("undecided", "met")


def test_a_jax_environment_may_end_in_a_placeholder_too():
    class Ending(Walk):
        def step(self, *arguments):
            shown, state, reward, _, ended, _ = super().step(*arguments)
            return shown, state, reward, ended, False, {"final_observation": jnp.where(ended, jnp.nan, shown)}

    assert quick(Ending()).metrics[0]["episode_length"] == 10
