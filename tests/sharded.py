"""Prints, for each algorithm, how far its update on 2 and on 4 devices is from its update on 1.

This is a script, because JAX fixes its number of devices when it starts.
"""

import functools
import json

import jax

jax.config.update("jax_num_cpu_devices", 4)

import numpy as np  # noqa: E402
from bench import flat, on_bench  # noqa: E402
from toys import Drift  # noqa: E402

import tether  # noqa: E402
from tether.compiling import Compiled  # noqa: E402
from tether.rollout.placement import Placement  # noqa: E402
from tether.training.update import update  # noqa: E402

REPLAY_SETTINGS = {
    "rollout": 16,
    "critic_hidden": [8],
    "critic_steps": 2,
    "critic_batch": 16,
    "actor_batch": 32,
    "buffer_size": 256,
}
CASES = {
    "a2c": (tether.A2C(rollout=16, optimiser="sgd", learning_rate=0.1), None),
    "ppo": (tether.PPO(rollout=16, epochs=2, minibatch=16), None),
    "npg": (tether.NPG(rollout=16, critic_epochs=1), None),
    "trpo": (tether.TRPO(rollout=16, critic_epochs=1), None),
    "cpo": (tether.TRPO(rollout=16, critic_epochs=1), tether.CPO()),
    "actor-critic": (tether.ActorCritic(learning_starts=0, **REPLAY_SETTINGS), None),
    "replay-trpo": (tether.ReplayTRPO(random_steps=0, rounds=2, **REPLAY_SETTINGS), None),
    "sac": (tether.SAC(random_steps=0, rollout=16, critic_hidden=[8], replay_ratio=0.06, buffer_size=256), None),
}


def weights_of(learner):
    state = learner.algorithm_state
    return flat((state.controller.actor, state.critic))


def relative_differences(algorithm, constraint_method):
    with on_bench(Drift, algorithm, limits=[tether.Limit("cost", 8)], enforce=constraint_method) as bench:
        before = jax.device_get(bench.state.learner)
        rollout = jax.device_get(bench.collect())

    def weight_change_on(device_count):
        placement = Placement(jax.devices("cpu")[:device_count])
        placed_rollout = placement.put_rollout(rollout)
        if device_count > 1:
            assert placed_rollout.action.addressable_shards[0].data.shape[1] == 4 // device_count
        compiled = Compiled(functools.partial(update, bench.setup.plan.algorithm))
        after, _, _ = compiled(placement.put(before), placed_rollout, np.int32(0), np.float32(0))
        return weights_of(after) - weights_of(before)

    reference = weight_change_on(1)
    return [float(np.linalg.norm(weight_change_on(count) - reference) / np.linalg.norm(reference)) for count in (2, 4)]


if __name__ == "__main__":
    print(json.dumps({name: relative_differences(algorithm, method) for name, (algorithm, method) in CASES.items()}))
