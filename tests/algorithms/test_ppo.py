import dataclasses
import functools

import jax
import numpy as np
import pytest
from bench import flat, quick, setting, shaken, update
from gymnasium import spaces
from toys import Anything, Counter, Drift

import tether
from tether.algorithms.parts.on_policy import study
from tether.algorithms.parts.optimisers import remaining

PLAIN = tether.PPO(rollout=16, epochs=3, minibatch=16, learning_rate=0.02, gae_lambda=0.9)


@functools.cache
def outcome(**changes):
    learner, rollout = setting(Drift, rule := dataclasses.replace(PLAIN, **changes))
    return update(rule, learner, rollout, progress=0.25)


@pytest.mark.parametrize(
    "change",
    [
        {"dual_clip": 1.01},
        {"value_clip": 0.01},
        {"recompute_advantages": True},
        {"max_grad_norm": None},
        {"normalise_advantages": False},
        {"normalise_values": False},
        {"optimiser": "rmsprop"},
    ],
    ids=str,
)
def test_an_option_changes_the_update(change):
    assert np.abs(flat(outcome(**change)[0].model) - flat(outcome()[0].model)).max() > 1e-3


def test_a_large_kl_skips_the_remaining_epochs():
    assert (outcome(target_kl=1e-6)[1].epochs, outcome()[1].epochs) == (1, 3)


def test_schedules_fall_as_named():
    assert [remaining(name, np.float32(1 / 3)) for name in ("constant", "linear", "cosine")] == pytest.approx(
        [1, 2 / 3, 0.75]
    )


def test_the_value_clip_is_in_the_critics_units_whatever_the_rewards_scale():
    rule = dataclasses.replace(PLAIN, value_clip=0.01)
    learner, rollout = setting(Drift, rule)
    scaled = update(rule, learner, rollout._replace(signals=1024 * rollout.signals), progress=0.25)[0]
    np.testing.assert_allclose(flat(scaled.critic), flat(outcome(value_clip=0.01)[0].critic), atol=1e-3)


def test_a2c_takes_one_step_along_the_textbook_gradient():
    rule = tether.A2C(
        rollout=4,
        gamma=0,
        critic_pace=2,
        optimiser="sgd",
        learning_rate=0.1,
        max_grad_norm=None,
        normalise_values=False,
        normalise_advantages=False,
    )
    learner, rollout = setting(lambda: Anything(spaces.Box(0, 0, (1,)), reward=lambda action: 3.0 * action), rule)
    state, taken = update(rule, learner, rollout)[0], np.asarray(rollout.action[..., 0])
    # For a fair coin, the gradient of log p(a) by the logit of heads is a - 1/2.
    slope = (3 * taken * (taken - 0.5)).mean()
    np.testing.assert_allclose(state.controller.actor.head.bias, [-0.1 * slope, 0.1 * slope], rtol=1e-5)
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
    samples = jax.jit(
        lambda: study(learner.rule, rollout, PLAIN, learner.objective).samples.minibatches(jax.random.key(0), 16)
    )()
    assert samples.action.shape == (4, 1, 16, 2)
    np.testing.assert_array_equal(np.sort(samples.action, None), np.sort(rollout.action, None))


def test_the_critic_trains_the_actors_layers_only_when_they_are_shared():
    rule = tether.A2C(rollout=4, optimiser="sgd", gamma=0)
    for shared in (False, True):
        # Every advantage is the same, so once they are centred only the critic has anything to learn.
        learner, rollout = setting(lambda: Counter(length=1), rule, network=tether.Network(hidden=(4,), shared=shared))
        before = learner.rule._replace(critic=shaken(learner.rule.critic))
        after = update(rule, learner, rollout, state=before)[0]
        moved = np.abs(flat(after.controller.actor.torso) - flat(before.controller.actor.torso)).max()
        assert (moved > 1e-5) == shared == (after.critic.torso is None)


def test_an_entropy_bonus_cannot_widen_the_spread_without_bound():
    rule = tether.PPO(rollout=4, entropy_weight=1, learning_rate=0.3, schedule="constant")
    run = quick(lambda: Anything(action_space=spaces.Box(-1, 1, (2,))), rule, steps=1600)
    assert 1.9 < run.metrics[-1]["spread"] < 2.01
