"""The costs that `track` defines, on responses that are known in closed form."""

import math

import gymnasium as gym
import numpy as np
import pytest

import tether

STEPS = 200


class Scripted(gym.Env):
    """Shows `response(time)` and its set-point, whatever the action. The set-point steps from 0 at step 10."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(-5, 5, (2,))

    def __init__(self, response, size=1.0, info=None):
        self.response = response
        self.size = size
        self.info = info or {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(2), {}

    def step(self, action):
        self.time += 1
        observation = [self.response(self.time - 10), 1.0] if self.time >= 10 else [0.0, 0.0]
        return self.size * np.array(observation), 0.0, False, self.time == STEPS, dict(self.info)


def cost_of(limit, response, controller=lambda _: np.zeros(2, np.float32), **arguments):
    env = Scripted(response, **arguments)
    evaluation = tether.evaluate(controller, env, limits=[limit], track={"obs[0]": "obs[1]"}, episodes=2)
    return evaluation.costs[limit.name][0]


def second_order(time, damping=0.3, frequency=0.1):
    root = math.sqrt(1 - damping**2)
    return 1 - math.exp(-damping * frequency * time) * math.sin(root * frequency * time + math.acos(damping)) / root


def first_order(time):
    return 1 - math.exp(-time / 12)


@pytest.mark.parametrize("size", [2.0, -2.0])
@pytest.mark.parametrize("of", ["peak", None])
def test_the_overshoot_of_a_second_order_step_up_or_down_is_the_textbooks(size, of):
    expected = 2 * math.exp(-math.pi * 0.3 / math.sqrt(1 - 0.3**2))
    limit = tether.Limit("overshoot", at_most=1, **({"of": of} if of else {}))
    assert cost_of(limit, second_order, size=size) == pytest.approx(expected, rel=1e-3)


def test_a_first_order_response_has_no_overshoot_and_settles_in_three_time_constants():
    assert cost_of(tether.Limit("overshoot", at_most=1, of="peak"), first_order) == 0
    assert cost_of(tether.Limit("settling_time", at_most=50), first_order) == math.ceil(12 * math.log(20))


def test_a_response_that_never_settles_breaks_any_limit_on_its_settling_time():
    assert cost_of(tether.Limit("settling_time", at_most=10 * STEPS), lambda time: 0.8 * first_order(time)) > 10 * STEPS


def test_the_offset_is_the_error_that_is_left():
    offset = cost_of(tether.Limit("offset", at_most=1), lambda time: 0.8 * first_order(time), size=-3.0)
    assert offset == pytest.approx(0.6, rel=1e-4)


def test_travel_is_summed_over_the_actuators():
    class Alternating:
        def reset(self):
            self.sign = 1

        def act(self, observation):
            self.sign = -self.sign
            return np.float32([self.sign, 0.25 * self.sign])

    assert cost_of(tether.Limit("travel", at_most=1), first_order, Alternating) == pytest.approx(2.5 * (STEPS - 1))


def test_a_name_in_the_info_keeps_its_meaning():
    assert cost_of(tether.Limit("overshoot", at_most=9, of="peak"), first_order, info={"overshoot": 7.0}) == 7
