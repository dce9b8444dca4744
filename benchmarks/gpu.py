"""Checks the GPU path against the CPU, and times both. Run by `make gpu`; exits with 1 if a check fails."""

import statistics
import sys

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import tether
from benchmarks import records, tasks


class Steer:
    """A JAX environment: steer a point in 32 dimensions to the origin, in episodes of 20 steps."""

    default_params = None

    def observation_space(self, params):
        return gym.spaces.Box(-np.inf, np.inf, (32,))

    def action_space(self, params):
        return gym.spaces.Box(-1, 1, (32,))

    def reset(self, key, params):
        point = jax.random.normal(key, (32,))
        return point, (point, 0)

    def step(self, key, state, action, params):
        point, time = state[0] + 0.3 * action, state[1] + 1
        shown = jnp.where(time == 20, self.reset(key, params)[0], point)
        return shown, (shown, time % 20), -(point**2).mean(), False, time == 20, {"final_observation": point}


_WIDE = tether.ReplayTRPO(critic_hidden=(512, 512), rollout=20, rounds=2, random_steps=0)
CASES = {
    "TRPO, a JAX environment, 1,024 environments": (
        Steer,
        tether.TRPO(rollout=20, critic_minibatch=2048),
        1024,
        600_000,
    ),
    "PPO, a JAX environment, 1,024 environments": (Steer, tether.PPO(rollout=20, minibatch=2048), 1024, 600_000),
    "PPO, pixels": (tasks.Catch, tether.PPO(), 16, 40_000),
    "ReplayTRPO, critics of 512×512": (Steer, _WIDE, 16, 12_000),
}


def main(device="gpu"):
    rows, passed = [], True
    for name, (env, algorithm, num_envs, steps) in CASES.items():
        runs = [tether.train(env, algorithm, envs=num_envs, steps=steps, device=where) for where in ("cpu", device)]
        speeds = [statistics.median(line["steps_per_second"] for line in run.metrics) for run in runs]
        # The first update starts from the same weights and noise, so reduced precision would show in its KL.
        kls = [run.metrics[0]["kl"] for run in runs]
        first, (usual, found) = runs[0].metrics[0]["recent_return"], [run.evaluation.mean_return for run in runs]
        good = abs(kls[1] / kls[0] - 1) < 0.02 and found - first > 0.8 * (usual - first)
        good &= all(line["kl"] <= line.get("max_kl", np.inf) for line in runs[1].metrics)
        passed &= good
        rows.append(
            [name, *(f"{speed:,.0f}" for speed in speeds), f"{usual:.3g}, {found:.3g}", "yes" if good else "**no**"]
        )
    card = jax.devices(device)[0].device_kind
    header = ["Case", "CPU steps/s", f"{card} steps/s", "Return on each", "Agrees with the CPU"]
    records.publish(f"speed: {device}", records.table(header, rows))
    return 0 if passed else 1


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except tether.TetherError as error:
        sys.exit(f"error: {error}")
