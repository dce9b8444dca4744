"""A JAX environment with gymnax's interface."""

import jax
import jax.numpy as jnp
from gymnasium import spaces


class Walk:
    """Steer a point to the origin in ten steps. The cost is the action's size."""

    default_params = None

    def __init__(self, reward_at_three=None):
        self.reward_at_three = reward_at_three

    def observation_space(self, params):
        return spaces.Box(-9, 9, (2,))

    def action_space(self, params):
        return spaces.Box(-1, 1, (2,))

    def reset(self, key, params):
        point = jax.random.normal(key, (2,))
        return point, {"point": point, "time": 0, "key": key}

    def step(self, key, state, action, params):
        point, time = state["point"] + 0.3 * action, state["time"] + 1
        reward, truncated = -jnp.linalg.norm(point), time == 10
        if self.reward_at_three is not None:
            reward = jnp.where(time == 3, self.reward_at_three, reward)
        shown = jnp.where(truncated, self.reset(key, params)[0], point)
        state = {"point": shown, "time": time % 10, "key": key}
        return shown, state, reward, False, truncated, {"final_observation": point, "cost": jnp.abs(action).sum()}
