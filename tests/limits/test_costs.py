"""A cost can read every part of a transition, in each kind of environment."""

import gymnasium as gym
import numpy as np
import pytest
from bench import quick, setting
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from jax_toys import Walk
from toys import Counter, Drift

import tether
from tether import Limit

ALGORITHM = tether.A2C(rollout=40, optimiser="adam")


def rollout_of(env, *costs, **options):
    """Collect one rollout, with a limit for each of the costs."""
    limits = [Limit(f"cost{index}", 1, cost) for index, cost in enumerate(costs)]
    _, rollout = setting(env, ALGORITHM, limits=limits, **options)
    return rollout


FORMS = {
    "plain": (Drift, {}),
    "workers": ("toys:Drift", {"workers": 1}),
    "in place": (lambda: Drift(in_place=True), {}),
    "NEXT_STEP": (lambda: SyncVectorEnv([Drift] * 4, autoreset_mode=AutoresetMode.NEXT_STEP), {}),
    "SAME_STEP": (lambda: SyncVectorEnv([Drift] * 4, autoreset_mode=AutoresetMode.SAME_STEP), {}),
    "jax": (Walk, {}),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_cost_reads_the_whole_transition(form):
    env, options = FORMS[form]
    rollout = rollout_of(
        env,
        "next_obs[1] - obs[0]",
        "sum(abs(action - previous_action))",
        "reward + 10 * terminated + 100 * truncated",
        lambda o, a, i, truncated, *, next_obs: truncated * next_obs[0],
        **options,
    )
    obs = rollout.observation.parts[0]
    next_obs = rollout.next_observation.parts[0]
    reward = rollout.rewards_and_costs[..., 0]
    action = rollout.action.clip(-1, 1)
    action_change = np.abs(action - np.roll(action, 1, axis=0)).sum(-1)
    expected = [
        next_obs[..., 1] - obs[..., 0],
        np.where(rollout.episode_step == 1, 0, action_change),
        reward + 100 * rollout.truncated,
        rollout.truncated * next_obs[..., 0],
    ]
    assert rollout.truncated.any()
    np.testing.assert_allclose(rollout.rewards_and_costs[..., 1:], np.stack(expected, axis=-1), atol=1e-4)


@pytest.mark.parametrize("vector", [False, True])
def test_a_cost_reads_attributes_through_wrappers_before_the_reset(vector):
    def make():
        return gym.wrappers.OrderEnforcing(Counter(7))

    def make_vector():
        return SyncVectorEnv([make] * 4)

    costs = ["env.time + env.unwrapped.length", lambda obs, action, info, env: env.time]
    rollout = rollout_of(make_vector if vector else make, *costs)
    np.testing.assert_array_equal(rollout.rewards_and_costs[..., 1], rollout.episode_step + 7)
    np.testing.assert_array_equal(rollout.rewards_and_costs[..., 2], rollout.episode_step)


@pytest.mark.parametrize("env", [Walk, lambda: SyncVectorEnv([Counter] * 4, autoreset_mode=AutoresetMode.SAME_STEP)])
def test_attributes_that_a_reset_would_have_changed_are_refused(env):
    with pytest.raises(tether.TetherError, match="cannot read env"):
        quick(env, limits=[Limit("time", 1, "env.time")])


def test_a_function_gets_the_inputs_that_its_signature_asks_for():
    # Each function is paired with its value on Counter's last step, where obs is 9, next_obs is 10 and the cost is 2.
    cases = [
        # These names are not all those of inputs, so they get obs, action and info by position.
        (lambda reward, env, anything: reward[0] + anything["cost"], 11),
        (lambda *given: len(given), 3),
        # A default is kept, unless it is only a placeholder.
        (lambda obs, action, info, env=5, scale=2: env * scale, 10),
        (lambda obs, action, info, terminated=False: terminated, 1),
        # The names of inputs may come in any order.
        (lambda next_obs: next_obs[0], 10),
        (lambda obs, action, terminated: terminated, 1),
        (lambda next_obs, action, info: next_obs[0], 10),
        (lambda obs, next_obs, action: next_obs[0] + obs[0], 19),
        (lambda o, a, next_obs: next_obs[0] + o[0], 19),
    ]
    functions, expected = zip(*cases, strict=True)
    rollout = rollout_of(Counter, *functions)
    assert rollout.rewards_and_costs[9, 0, 1:].tolist() == list(expected)


def test_a_function_with_an_unknown_parameter_is_refused():
    with pytest.raises(tether.TetherError, match=r"takes 'nextobs'.*Did you mean next_obs"):
        Limit("cost", 1, lambda obs, action, info, nextobs: 0)


def test_a_cost_reads_the_action_as_it_was_given_though_the_environment_changes_it():
    class Scaling(Counter):
        action_space = gym.spaces.Box(-1, 1, (1,))

        def step(self, action):
            action *= 100
            return super().step(0)

    for env in Scaling, lambda: gym.vector.SyncVectorEnv([Scaling] * 4):
        assert 0 < rollout_of(env, "abs(action[0])").rewards_and_costs[..., 1].max() <= 1


class Graded(Counter):
    """Gives `quality` in the info of its last step only."""

    def step(self, action):
        *rest, _ = super().step(action)
        info = {"quality": 0.5} if self.time == self.length else {}
        return *rest, info


@pytest.mark.slow
def test_a_key_of_the_last_step_works_however_long_the_episode():
    limits = [Limit("quality", at_least=0.4), Limit("poor", 3, "2 * (quality < 0.9)")]
    with pytest.warns(UserWarning, match="'quality' has not been in the info for 5,000 steps"):
        run = quick(lambda: Graded(5100), limits=limits, eval_episodes=1)
    assert [sums.tolist() for sums in run.evaluation.costs.values()] == [[0.5], [2]]


def test_check_shows_the_costs_of_a_random_policy(tether_command):
    flags = "--limit", "cost=1/step", "--limit", "late=0", "--cost", "late=env.time > 8"
    status, output, _ = tether_command("check", "toys:Counter", *flags)
    assert status == 0
    assert "at random: a mean of 2 per step" in output
    assert "at random: 5 of 5 episodes had any cost; a mean of 2 per episode" in output
    status, output, _ = tether_command("check", "toys:Counter", "--limit", "late=0", "--cost", "late=obs[0] > 9")
    assert status == 1
    assert "Write the cost with next_obs" in output
    status, _, _ = tether_command("check", "toys:Counter", "--limit", "cots=1")
    assert status == 2
