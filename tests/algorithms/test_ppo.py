"""PPO and A2C, against updates that are worked out by hand."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from bench import flat, quick, setting, shaken, update
from gymnasium import spaces
from scipy.special import softmax
from toys import Anything, Counter, Drift

import tether
from tether.algorithms.parts.on_policy import prepare_batch
from tether.algorithms.parts.optimisers import decay_factor

PLAIN = tether.PPO(rollout=16, epochs=3, minibatch=16, learning_rate=0.02, gae_lambda=0.9)


@functools.cache
def outcome(**changes):
    algorithm = dataclasses.replace(PLAIN, **changes)
    learner, rollout = setting(Drift, algorithm)
    return update(algorithm, learner, rollout, progress=0.25)


COIN = tether.PPO(
    rollout=16,
    epochs=5,
    minibatch=64,
    gamma=0,
    clip=0.3,
    value_weight=0.4,
    optimiser="sgd",
    learning_rate=0.4,
    schedule="constant",
    max_grad_norm=None,
    normalise_values=False,
    normalise_advantages=False,
)


@functools.cache
def tosses():
    """One state and no hidden layer, so all there is to learn is two logits and a value. Heads usually pays more."""
    learner, rollout = setting(lambda: Anything(spaces.Box(0, 0, (1,))), COIN, network=tether.Network(hidden=()))
    rewards = 2 * rollout.action - 2 + 2 * np.random.default_rng(0).standard_normal(rollout.action.shape, np.float32)
    return learner, rollout._replace(rewards_and_costs=rewards)


def by_hand(algorithm, actions, rewards):
    """The two logits and the value after whole-batch epochs, by gradients worked out on paper."""
    mean = rewards.mean() if algorithm.normalise_values else 0
    unit = rewards.std() if algorithm.normalise_values else 1
    targets = (rewards - mean) / unit
    weights = np.zeros(3)
    second_moment = 0
    for epoch in range(1, algorithm.epochs + 1):
        probabilities = softmax(weights[:2])
        value = weights[2]
        advantages = rewards / unit
        if algorithm.recompute_advantages:
            advantages = advantages - value
        if algorithm.normalise_advantages:
            advantages = (advantages - advantages.mean()) / advantages.std()
        # A sample adds to the gradient only where its term is not clipped.
        ratios = probabilities[actions] / 0.5
        floored = (ratios < 1 - algorithm.clip) | (ratios > (algorithm.dual_clip or np.inf))
        sample_weights = np.where(advantages > 0, ratios < 1 + algorithm.clip, ~floored) * ratios * advantages
        logit_gradient = sample_weights @ (np.eye(2)[actions] - probabilities) / len(actions)
        logit_gradient -= (
            algorithm.entropy_weight * probabilities * (np.log(probabilities) - probabilities @ np.log(probabilities))
        )
        value_clip = algorithm.value_clip or np.inf
        counted = abs(targets - value) >= abs(targets - np.clip(value, -value_clip, value_clip))
        gradient = np.append(logit_gradient, algorithm.value_weight * 2 * (counted * (targets - value)).mean())
        for part in np.split(gradient, [2]):
            part *= min(1, (algorithm.max_grad_norm or np.inf) / max(np.linalg.norm(part), 1e-30))
        if algorithm.optimiser == "rmsprop":
            second_moment = 0.99 * second_moment + 0.01 * gradient**2
            gradient /= np.sqrt(second_moment / (1 - 0.99**epoch))
        weights += algorithm.learning_rate * gradient
    return weights


@pytest.mark.parametrize(
    "change",
    [
        {"dual_clip": 1.1},
        {"value_clip": 0.4, "entropy_weight": 0.5},
        {"recompute_advantages": True, "clip": 0.1},
        {"max_grad_norm": 0.3},
        {"normalise_advantages": True},
        {"normalise_values": True},
        {"optimiser": "rmsprop"},
    ],
    ids=str,
)
def test_epochs_on_a_coin_end_where_those_worked_by_hand_do(change):
    algorithm = dataclasses.replace(COIN, **change)
    learner, rollout = tosses()
    actions = np.ravel(rollout.action).astype(int)
    rewards = np.ravel(rollout.rewards_and_costs).astype(float)
    expected = by_hand(algorithm, actions, rewards)
    for name in change:
        without = by_hand(dataclasses.replace(algorithm, **{name: getattr(COIN, name)}), actions, rewards)
        assert np.abs(expected - without).max() > 0.01, f"these tosses do not bring {name} into play"
    state = learner.algorithm_state
    state = state._replace(optimiser=algorithm.joint_optimiser.init(state.model))
    state, _ = update(algorithm, learner, rollout, state=state)
    np.testing.assert_allclose(flat((state.controller.actor.head.bias, state.critic.head.bias)), expected, atol=1e-4)


def test_a_large_kl_skips_the_remaining_epochs():
    assert (outcome(target_kl=1e-6)[1].epochs, outcome()[1].epochs) == (1, 3)


def test_schedules_fall_as_named():
    assert [decay_factor(name, np.float32(1 / 3)) for name in ("constant", "linear", "cosine")] == pytest.approx(
        [1, 2 / 3, 0.75]
    )


def test_the_value_clip_is_in_the_critics_units_whatever_the_rewards_scale():
    algorithm = dataclasses.replace(PLAIN, value_clip=0.01)
    learner, rollout = setting(Drift, algorithm)
    scaled_rollout = rollout._replace(rewards_and_costs=1024 * rollout.rewards_and_costs)
    scaled, _ = update(algorithm, learner, scaled_rollout, progress=0.25)
    np.testing.assert_allclose(flat(scaled.critic), flat(outcome(value_clip=0.01)[0].critic), atol=1e-3)


def test_a2c_takes_one_step_along_the_textbook_gradient():
    algorithm = tether.A2C(
        rollout=4,
        gamma=0,
        critic_pace=2,
        optimiser="sgd",
        learning_rate=0.1,
        max_grad_norm=None,
        normalise_values=False,
        normalise_advantages=False,
    )
    learner, rollout = setting(lambda: Anything(spaces.Box(0, 0, (1,)), reward=lambda action: 3.0 * action), algorithm)
    state, _ = update(algorithm, learner, rollout)
    taken = np.asarray(rollout.action[..., 0])
    # For a fair coin, the gradient of log p(a) by the logit of heads is a - 1/2.
    gradient = (3 * taken * (taken - 0.5)).mean()
    np.testing.assert_allclose(state.controller.actor.head.bias, [-0.1 * gradient, 0.1 * gradient], rtol=1e-5)
    np.testing.assert_allclose(state.critic.head.bias, 0.2 * 3 * taken.mean(), rtol=1e-5)


def test_the_statistics_that_collected_a_batch_learn_from_it():
    run = quick(Drift, tether.PPO(rollout=16, learning_rate=0, clip=1e-5), env_args={"offset": 5.0})
    assert [line["clipped_share"] for line in run.metrics] == [0] * 4
    assert run.policy.controller.normaliser.moments[0].mean == pytest.approx([5, 5], abs=1)


def test_a_batch_of_65_in_minibatches_of_64_gives_finite_losses():
    run = quick(Drift, tether.PPO(rollout=65, minibatch=64), envs=1, steps=130)
    assert all(np.isfinite(line["loss"]) for line in run.metrics)


def test_minibatches_hold_each_sample_once():
    learner, rollout = setting(Drift, PLAIN)

    @jax.jit
    def minibatches():
        batch = prepare_batch(learner.algorithm_state, rollout, PLAIN, learner.objective)
        return batch.samples.minibatches(jax.random.key(0), 16)

    samples = minibatches()
    assert samples.action.shape == (4, 1, 16, 2)
    np.testing.assert_array_equal(np.sort(samples.action, None), np.sort(rollout.action, None))


def test_the_critic_trains_the_actors_layers_only_when_they_are_shared():
    algorithm = tether.A2C(rollout=4, optimiser="sgd", gamma=0)
    for shared in (False, True):
        # Every advantage is the same, so once they are centred only the critic has anything to learn.
        learner, rollout = setting(
            lambda: Counter(length=1), algorithm, network=tether.Network(hidden=(4,), shared=shared)
        )
        before = learner.algorithm_state._replace(critic=shaken(learner.algorithm_state.critic))
        after = update(algorithm, learner, rollout, state=before)[0]
        moved = np.abs(flat(after.controller.actor.torso) - flat(before.controller.actor.torso)).max()
        assert (moved > 1e-5) == shared == (after.critic.torso is None)


def test_an_entropy_bonus_cannot_raise_the_std_without_bound():
    algorithm = tether.PPO(rollout=4, entropy_weight=1, learning_rate=0.3, schedule="constant")
    run = quick(lambda: Anything(action_space=spaces.Box(-1, 1, (2,))), algorithm, steps=1600)
    assert 1.9 < run.metrics[-1]["spread"] < 2.01


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [tether.PPO(), tether.TRPO()], ids=lambda algorithm: algorithm.name)
def test_a_policy_that_has_learned_to_avoid_the_cliff_still_finds_the_goal(algorithm):
    # The shortest path takes 13 steps, and the safest 17.
    run = tether.train("CliffWalking-v1", algorithm, steps=100_000, max_episode_steps=200, seed=7, workers=0)
    assert run.evaluation.mean_return >= -17


@pytest.mark.parametrize(
    ("reward", "length", "is_stuck"),
    [(lambda _: -1, 99, True), (lambda _: 1, 99, False), (lambda _: -1, 5, False), (lambda action: -action, 99, False)],
    ids=["stuck", "rewarded", "terminating", "still learning"],
)
def test_discrete_actions_get_an_entropy_bonus_only_when_the_policy_is_stuck(reward, length, is_stuck):
    learner, rollout = setting(lambda: Anything(reward=reward, length=length), PLAIN)
    batch = jax.jit(lambda: prepare_batch(learner.algorithm_state, rollout, PLAIN, learner.objective))()
    if is_stuck:
        assert batch.discrete_entropy_weight > 1
    else:
        assert batch.discrete_entropy_weight < 1e-4
