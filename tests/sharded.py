"""Run as a script, since JAX fixes its devices at the start: prints how far updates on 2 and 4 are from those on 1."""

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
from tether.training.step import update  # noqa: E402

REPLAY = {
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
    "actor-critic": (tether.ActorCritic(learning_starts=0, **REPLAY), None),
    "replay-trpo": (tether.ReplayTRPO(random_steps=0, rounds=2, **REPLAY), None),
    "sac": (tether.SAC(random_steps=0, rollout=16, critic_hidden=[8], replay_ratio=0.06, buffer_size=256), None),
}


def differences(rule, way):
    with on_bench(Drift, rule, limits=[tether.Limit("cost", 8)], enforce=way) as bench:
        fresh, rollout = jax.device_get((bench.state.learner, bench.collect()))
    moves = []
    for count in (1, 2, 4):
        placement = Placement(jax.devices("cpu")[:count])
        placed = placement.put_rollout(rollout)
        assert count == 1 or placed.action.addressable_shards[0].data.shape[1] == 4 // count
        after = Compiled(functools.partial(update, bench.setup.plan.algorithm))(
            placement.put(fresh), placed, np.int32(0), np.float32(0)
        )[0]
        moves.append(
            np.subtract(*(flat((x.algorithm_state.controller.actor, x.algorithm_state.critic)) for x in (after, fresh)))
        )
    return [float(np.linalg.norm(move - moves[0]) / np.linalg.norm(moves[0])) for move in moves[1:]]


if __name__ == "__main__":
    print(json.dumps({name: differences(*case) for name, case in CASES.items()}))
