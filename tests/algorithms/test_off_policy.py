"""ActorCritic and ReplayTRPO, and the replay buffer that they share with SAC."""

import dataclasses
import itertools

import equinox as eqx
import gymnasium as gym
import jax
import numpy as np
import pytest
from bench import flat, on_bench, quick, setting, shaken, update
from gymnasium import spaces
from jax_toys import Walk
from toys import Anything, Bandit, Counter, Drift

import tether
from tether.algorithms.parts import q_critics
from tether.limits.multipliers import MultiplierState
from tether.policy.explorers import EpsilonExplorer
from tether.rollout.replay import Indices
from tether.spaces import Observation

REWARDS = np.array([[0, 1.0], [2, 0], [-1, 3]])
# The next state for each state and action, where -1 is termination.
NEXT = np.array([[1, 2], [0, 2], [1, -1]])
GAMMA = 0.7
POLICY = np.array([0.85, 0.15])


class Chain(gym.Env):
    """Three states. Action 1 in the last one ends the episode; a time limit cuts the others."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(3))
        return self.state, {}

    def step(self, action):
        reward = REWARDS[self.state, action]
        next_state = NEXT[self.state, action]
        self.state = max(next_state, 0)
        return self.state, reward, next_state < 0, False, {}


def dynamic_programming(state_values):
    q = np.zeros((3, 2))
    for _ in range(200):
        q = REWARDS + GAMMA * np.where(NEXT < 0, 0, state_values(q)[NEXT])
    return q


def learned_values(algorithm, steps):
    """The values that the critic learns on `Chain`, with the actor held at `POLICY`."""
    with on_bench(Chain, algorithm, steps=steps, max_episode_steps=4) as bench:
        head = jax.tree.map(np.zeros_like, bench.state.controller.actor.head)
        bench.change(lambda actor: actor.head, eqx.tree_at(lambda x: x.bias, head, np.log(POLICY, dtype=np.float32)))
        list(bench.updates())
        state = bench.state.learner.algorithm_state
    critics = state.critic if isinstance(state.critic, tuple) else (state.critic,)
    return np.asarray(q_critics.Ensemble(critics, 0)(Observation((np.arange(3),))) * state.return_unit(0))[..., 0]


CRITIC_SETTINGS = {
    "gamma": GAMMA,
    "rollout": 16,
    "critic_hidden": (16,),
    "critic_learning_rate": 0.003,
    "critic_steps": 8,
    "critic_batch": 64,
}


@pytest.mark.parametrize(("bootstrap", "target"), [("expected", "soft"), ("max", "copy")])
@pytest.mark.slow
def test_the_q_critic_converges_to_dynamic_programming_on_exploring_data(bootstrap, target):
    algorithm = tether.ActorCritic(
        critic="q",
        bootstrap=bootstrap,
        target=target,
        target_period=3,
        epsilon=0.8,
        final_epsilon=0.8,
        actor_learning_rate=0,
        learning_starts=0,
        **CRITIC_SETTINGS,
    )
    expected = dynamic_programming(lambda q: q @ POLICY if bootstrap == "expected" else q.max(1))
    np.testing.assert_allclose(learned_values(algorithm, 12_000), expected, atol=0.08)


@pytest.mark.slow
def test_the_v_critic_corrects_for_exploration_as_far_as_truncated_ratios_do():
    algorithm = tether.ActorCritic(
        target="none", epsilon=0.8, final_epsilon=0.8, actor_learning_rate=0, learning_starts=0, **CRITIC_SETTINGS
    )
    behaviour = 0.2 * POLICY + 0.4
    # Espeholt et al. (2018), theorem 1: V-trace finds the value of the policy proportional to min(behaviour, target).
    truncated = np.minimum(behaviour, POLICY) / np.minimum(behaviour, POLICY).sum()
    expected = dynamic_programming(lambda q: q @ truncated) @ truncated
    naive = dynamic_programming(lambda q: q @ behaviour) @ behaviour
    assert np.abs(expected - naive).max() > 0.5
    np.testing.assert_allclose(learned_values(algorithm, 16_000)[:, 0], expected, atol=0.15)


@pytest.mark.parametrize("kind", [{}, {"critics": 1}], ids=["two critics", "one"])
@pytest.mark.slow
def test_replay_trpos_critics_converge_to_dynamic_programming(kind):
    algorithm = tether.ReplayTRPO(random_steps=10**6, actor_batch=8, buffer_size=20_000, **CRITIC_SETTINGS, **kind)
    np.testing.assert_allclose(learned_values(algorithm, 12_000), dynamic_programming(lambda q: q @ POLICY), atol=0.1)


ACTOR_CRITIC = tether.ActorCritic(rollout=8, learning_starts=0, critic_hidden=(8,), buffer_size=256, actor_batch=32)


def test_the_actors_advantage_stops_at_a_terminal_state():
    learner, rollout = setting(lambda: Counter(length=1), ACTOR_CRITIC)
    state = update(ACTOR_CRITIC, learner, rollout)[0]
    critic = shaken(state.critic)
    estimate = jax.jit(lambda: ACTOR_CRITIC.n_step_estimate(state, critic, state.buffer.recent(8), learner.objective))()
    np.testing.assert_allclose(estimate.targets * state.return_unit(0), 1, rtol=1e-4)


def test_no_gradient_reaches_the_target_or_passes_from_the_actor_to_the_critic():
    algorithm = dataclasses.replace(ACTOR_CRITIC, target="copy", target_period=3, critic_period=2, actor_period=1)
    learner, rollout = setting(Drift, algorithm)
    step = jax.jit(
        lambda state: algorithm.update(state, rollout, jax.random.key(0), learner.objective, np.float32(0))[0]
    )
    states = [learner.algorithm_state]
    for _ in range(3):
        states.append(step(states[-1]))

    def changed(part):
        return [(flat(part(a)) != flat(part(b))).any() for a, b in itertools.pairwise(states)]

    assert changed(lambda state: state.controller.actor) == [True, True, True]
    assert changed(lambda state: state.critic) == [False, True, False]
    assert changed(lambda state: state.target) == [False, False, True]
    np.testing.assert_array_equal(flat(states[3].target), flat(states[3].critic))


def test_the_buffer_keeps_the_probability_with_which_each_action_was_really_chosen():
    algorithm = dataclasses.replace(
        ACTOR_CRITIC, random_steps=32, epsilon=0.5, final_epsilon=0.5, learning_starts=200, rollout=8
    )
    with on_bench(lambda: Anything(action_space=spaces.Discrete(3), mask=lambda env: [1, 1, 0]), algorithm) as bench:
        bench.change(lambda actor: actor.head.bias, np.float32([30, 0, 60]))
        updates = bench.updates()
        lines = [next(updates) for _ in range(7)]
        stored = jax.device_get(bench.state.learner.algorithm_state.buffer.store.value)
    chances = np.exp(stored.log_prob)
    actions = stored.action[..., 0]
    # The second rollout was collected during the first update, and so is random too.
    np.testing.assert_allclose(chances[:16], 0.5, rtol=1e-5)
    np.testing.assert_allclose(chances[16:56], np.where(actions[16:56] == 0, 0.75, 0.25), rtol=1e-5)
    assert actions[16:56].mean() == pytest.approx(0.25, abs=0.08)
    assert [line["epsilon"] for line in lines[:2]] == [1, 0.5]
    assert [line["critic_loss"] is None for line in lines] == [True] * 6 + [False]


def test_under_limits_reward_and_cost_bootstrap_from_the_legal_action_with_the_best_weighted_q():
    algorithm = dataclasses.replace(ACTOR_CRITIC, critic="q", bootstrap="max", return_steps=1, gamma=1)
    env = Anything(action_space=spaces.Discrete(4), mask=lambda env: [1, 1, 1, 0], length=99)
    learner, rollout = setting(env, algorithm, envs=1, limits=[tether.Limit("cost", 1, "0")])
    state = update(algorithm, learner, rollout)[0]
    head = jax.tree.map(np.zeros_like, state.critic.head)
    table = np.float32([[9, 9], [5, 2], [0, 0], [99, 0]])
    critic = eqx.tree_at(lambda c: c.head, state.critic, eqx.tree_at(lambda h: h.bias, head, table.ravel()))
    objective = dataclasses.replace(learner.objective, control=MultiplierState(*np.ones((3, 1), np.float32)))
    estimate = jax.jit(lambda: algorithm.n_step_estimate(state, critic, state.buffer.recent(4), objective))()
    np.testing.assert_allclose(estimate.targets, [[5, 2]] * 4, atol=1e-5)


@pytest.mark.parametrize(("steps", "only"), [(3, np.inf), (8, 3)])
def test_n_step_returns_cross_neither_an_episodes_end_nor_the_write_position(steps, only):
    algorithm = dataclasses.replace(ACTOR_CRITIC, rollout=4, buffer_size=24)
    endings = iter([(1, "terminated"), (5, "terminated"), (7, "truncated")])
    with on_bench(lambda: Counter(*next(endings)), algorithm, envs=2) as bench:
        buffer = bench.state.learner.algorithm_state.buffer
        rows = []
        for number in range(4):
            rows.append(bench.collect(number))
            buffer = buffer.add(rows[-1]._replace(rewards_and_costs=rows[-1].totals), np.zeros((4, 2), np.float32))
    history = jax.tree.map(lambda *parts: np.concatenate(parts), *rows)
    times, env_indices = np.mgrid[4:16, :2]
    found = jax.jit(lambda: buffer.returns(Indices(times % 12, env_indices), steps, 0.5, only=only))()
    for start, env_index in zip(times.ravel(), env_indices.ravel(), strict=True):
        last = next(t for t in range(start, 16) if history.ended[t, env_index] or t in (15, start + 2))
        total = sum(0.5 ** (t - start) * history.totals[t, env_index, 0] for t in range(start, last + 1))
        assert found.rewards_and_costs[start - 4, env_index, 0] == total
        assert found.discount[start - 4, env_index] == 0.5 ** (last + 1 - start) * ~history.terminated[last, env_index]
        assert found.next_observation.parts[0][start - 4, env_index] == history.episode_step[last, env_index]
    recent = jax.device_get(buffer.recent(4))
    assert sorted(zip(recent.row.tolist(), recent.env.tolist(), strict=True)) == [(2, 0), (2, 1), (3, 0), (3, 1)]
    drawn = buffer.uniform(jax.random.key(0), (24_000,))
    np.testing.assert_allclose(np.bincount(2 * drawn.row + drawn.env), 1000, atol=130)
    # The chance of being among the newest share x of the steps is x^(1/recency).
    drawn = buffer.favouring_new(jax.random.key(0), (24_000,), 3.0)
    steps_ago = 2 * ((3 - drawn.row) % 12) + drawn.env
    np.testing.assert_allclose(np.bincount(steps_ago).cumsum() / 24_000, (np.arange(1, 25) / 24) ** (1 / 3), atol=0.01)


def test_the_favoured_share_of_the_buffer_spans_an_episode():
    algorithm = tether.ReplayTRPO(rollout=64, buffer_size=64, critic_hidden=(8,))
    learner, rollout = setting(Drift, algorithm, envs=1)
    state = learner.algorithm_state._replace(
        buffer=learner.algorithm_state.buffer.add(rollout, np.zeros((64, 1), np.float32))
    )
    # Half of the samples come from the newest episode, but never from over a half or under an eighth of all steps.
    for length, newest in (1000, 32), (32, 32), (16, 16), (8, 8), (2, 8):
        objective = eqx.tree_at(lambda x: x.estimator.estimate.length, learner.objective, np.float32(length))
        rows = algorithm._sample_indices(state, jax.random.key(0), (20_000,), objective).row
        assert np.mean(rows >= 64 - newest) == pytest.approx(0.5, abs=0.015)


def test_returns_are_long_only_early_and_only_where_one_action_matters_little():
    algorithm = tether.ReplayTRPO(critic_hidden=(8,), buffer_size=64, rollout=8)
    box = spaces.Box(-1, 1, (1,))
    learner, _ = setting(lambda: Anything(box, box), algorithm, network=tether.Network(initial_spread=0.01))
    # Q has a standard deviation of 1 over these observations, and a known slope in the action.
    # So it takes 0.1 / slope actions to change Q by a tenth of that.
    seen = Observation((np.float32([[1], [-1]] * 50),))

    def steps(slope, progress, algorithm=algorithm):
        state = learner.algorithm_state._replace(
            target=(lambda seen, action: (seen.parts[0] + slope * action)[..., None],)
        )
        return int(algorithm._choose_return_steps(state, seen, jax.random.key(0), np.float32(progress))[0])

    assert [steps(slope, 0) for slope in (1, 0.1, 0.05, 0.02, 0.001, 0)] == [1, 1, 2, 5, 8, 8]
    assert [steps(0.001, progress) for progress in (0.25, 0.5, 0.6, 1)] == [3, 2, 1, 1]
    assert steps(0.001, 0, tether.ReplayTRPO(return_steps=1)) == 1


def test_replay_trpos_actor_maximises_the_critics_and_not_their_targets():
    algorithm = tether.ReplayTRPO(rollout=8, random_steps=0, critic_hidden=(8,), critic_steps=1)
    learner, rollout = setting(Bandit, dataclasses.replace(algorithm, buffer_size=64))

    def preferring(bias):
        return tuple(
            eqx.tree_at(lambda x: x.head.bias, critic, np.float32(bias)) for critic in learner.algorithm_state.critic
        )

    state = learner.algorithm_state._replace(target=preferring([1, 0]), critic=preferring([0, 1]))
    actor = update(algorithm, learner, rollout, state=state)[0].controller.actor
    chances = actor(Observation((np.zeros((1, 1), np.float32),))).probs[0, 0]
    assert chances[1] > 0.6


@pytest.mark.parametrize("continuous", [True, False])
def test_replay_trpos_update_on_a_flat_critic_is_the_one_worked_by_hand(continuous):
    chosen = {"final_spread": 0.1} if continuous else {"entropy_weight": 0.7}
    small = {"rollout": 8, "buffer_size": 64, "critic_hidden": (8,), "critic_steps": 1, "critic_optimiser": "sgd"}
    algorithm = tether.ReplayTRPO(random_steps=0, critic_learning_rate=0, max_kl=0.04, **small, **chosen)
    actions = spaces.Box(-1, 1, (2,)) if continuous else spaces.Discrete(2)
    network = tether.Network(hidden=(), initial_spread=0.5)
    learner, rollout = setting(lambda: Anything(spaces.Box(0, 0, (1,)), actions), algorithm, network=network)
    state = eqx.tree_at(
        lambda x: x.explorer.controller.actor.head.bias, learner.algorithm_state, np.float32([0.6, -0.8])
    )
    flat_critics = jax.tree.map(np.zeros_like, state.critic)
    state = state._replace(critic=flat_critics, target=shaken(flat_critics))
    after, report = update(algorithm, learner, rollout, 0.75, state)
    # A quarter of the run is left.
    np.testing.assert_allclose(flat(after.target), 0.25 * flat(state.target), rtol=1e-5)
    assert report.step.max_kl == pytest.approx(0.01)
    if continuous:
        # Only the penalty has a gradient, and the mean action has a norm of 1.
        assert (report.step.gradient_norm, report.spread) == pytest.approx((2 * 0.02, 0.2), rel=1e-4)
    else:
        # Only the bonus has a gradient. For each logit, its size is p (1 - p) times the gap between the logits.
        p = 1 / (1 + np.exp(-1.4))
        assert report.step.gradient_norm == pytest.approx(0.7 / 4 * p * (1 - p) * 1.4 * 2**0.5, rel=1e-4)


def test_epsilon_falls_evenly_over_its_span_and_the_actor_learns_in_its_own_period():
    algorithm = dataclasses.replace(ACTOR_CRITIC, epsilon=0.9, final_epsilon=0.1, epsilon_span=0.4, actor_period=3)
    lines = quick(Bandit, algorithm, steps=320).metrics
    # Each line has the epsilon that collected its batch, which the update before it set.
    assert [line["epsilon"] for line in lines] == pytest.approx([0.9, 0.9, 0.7, 0.5, 0.3] + [0.1] * 5, abs=1e-6)
    assert [line["update"] for line in lines if line["actor_loss"] is not None] == [3, 6, 9]


@pytest.mark.parametrize(
    ("env", "random_steps", "held"),
    [(Drift, 999, 4), (Drift, 0, 64), (Walk(), 999, 4), ("Hopper-v5", 999, 10), ("Walker2d-v5", 999, 64)],
)
def test_replay_trpos_random_start_holds_every_other_environments_action(env, random_steps, held):
    algorithm = tether.ReplayTRPO(rollout=64, random_steps=random_steps, critic_hidden=(8,), buffer_size=256)
    with on_bench(env, algorithm) as bench:
        actions = np.asarray(bench.collect().action)
    assert [len(np.unique(actions[:, env_index, 0])) for env_index in range(4)] == [held, 64, held, 64]


@pytest.mark.parametrize("array", [np.asarray, jax.numpy.asarray])
def test_exploring_noise_is_standard_normal_and_correlated_within_each_block(array):
    explorer = EpsilonExplorer(None, np.float32(0), held_steps=4, correlation=0.3)
    # The map is linear, so applying it to the identity gives a square root of the covariance.
    root = explorer.correlated(array(np.eye(11, dtype=np.float32)[:, None]))[:, 0]
    block = np.arange(11) // 8
    assert root.dtype == np.float32
    np.testing.assert_allclose(root @ root.T, 0.7 * np.eye(11) + 0.3 * (block == block[:, None]), atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "own"),
    [(tether.ActorCritic, {"actor_batch": 8}), (tether.ReplayTRPO, {"actor_batch": 8, "rounds": 3}), (tether.SAC, {})],
)
def test_an_update_never_copies_the_buffer(kind, own, monkeypatch):
    seen = []
    monkeypatch.setattr("tether.training.update.require_update_memory", lambda _, x: seen.append(x.memory_analysis()))
    algorithm = kind(rollout=8, buffer_size=4_000_000, critic_hidden=(8,), critic_steps=2, critic_batch=8, **own)
    with on_bench(Drift, algorithm) as bench:
        list(itertools.islice(bench.updates(), 1))
    (memory,) = seen
    assert memory.alias_size_in_bytes > 100e6
    assert memory.temp_size_in_bytes < 1e6


@pytest.mark.parametrize(
    ("env", "algorithm", "options", "message"),
    [
        (Bandit, tether.ActorCritic(), {"network": tether.Network(memory=4)}, "ActorCritic .* memory"),
        (Bandit, tether.ReplayTRPO(), {"network": tether.Network(memory=4)}, "ReplayTRPO .* memory"),
        (Bandit, tether.SAC(), {"network": tether.Network(memory=4)}, "SAC .* memory"),
        (lambda: Anything(action_space=spaces.Box(0, np.inf)), tether.SAC(), {}, "SAC's critic takes bounded Box"),
        (Drift, tether.ActorCritic(critic="q"), {}, "Q critic takes one Discrete action"),
        (lambda: Anything(action_space=spaces.MultiBinary(2)), tether.ReplayTRPO(), {}, "or one Discrete action"),
        (lambda: Anything(action_space=spaces.Box(0, np.inf)), tether.ReplayTRPO(), {}, "bounded Box"),
        (
            lambda: Anything(spaces.Box(0, 1, (9999,))),
            tether.ReplayTRPO(buffer_size="1B"),
            {},
            r"80,0\d\d.\d GB.*buffer_size",
        ),
        (Drift, tether.ReplayTRPO(critic_steps=10**4, critic_batch=10**5), {}, "an update .* critic_steps or critic_b"),
        (
            Drift,
            tether.ReplayTRPO(critic_hidden=[8192] * 16),
            {},
            "the networks .* hidden or .* or critics or critic_h",
        ),
    ],
)
def test_what_replay_cannot_do_is_refused_by_name(env, algorithm, options, message, tmp_path):
    with pytest.raises(tether.TetherError, match=message):
        quick(env, algorithm, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
