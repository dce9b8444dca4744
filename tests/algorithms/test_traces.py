"""A short seeded run of each algorithm gives the figures in `traces.json`.

This tells a change of behaviour from a change of text. While it passes, the stored benchmark results still describe how
Tether learns. After a deliberate change, run this file to record new traces, and measure the benchmarks again.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import tether

TRACES = Path(__file__).with_name("traces.json")
_REPLAY = {"rollout": 16, "critic_hidden": [8], "critic_batch": 16, "buffer_size": 512}
_REPLAY_TRPO = tether.ReplayTRPO(**_REPLAY, random_steps=32, actor_batch=32, critic_steps=4, rounds=2)
_MEAN = [tether.Limit("effort", 5, "abs(action[0])")]
_EVENT = [tether.Limit("fell", chance=0.1, cost="terminated")]
CASES = {
    # The first batch's targets are centred, so on the whole batch the gradient of the critic's bias is rounding error.
    # An adaptive optimiser makes a full step of that, in either direction. Plain gradient descent does not.
    "a2c": {"algorithm": tether.A2C(rollout=16, optimiser="sgd", learning_rate=0.01)},
    "ppo": {"algorithm": tether.PPO(rollout=16, epochs=2, minibatch=32), "limits": _MEAN},
    "ppo, discrete": {"env": "CartPole-v1", "algorithm": tether.PPO(rollout=16, epochs=2), "limits": _EVENT},
    "npg": {"algorithm": tether.NPG(rollout=16, critic_epochs=1, cg_iterations=3)},
    "trpo": {"algorithm": tether.TRPO(rollout=16, critic_epochs=1, cg_iterations=3), "limits": _MEAN},
    "actor-critic": {"algorithm": tether.ActorCritic(**_REPLAY, learning_starts=32)},
    "replay-trpo": {"algorithm": _REPLAY_TRPO, "limits": _MEAN},
    "sac": {"algorithm": tether.SAC(**_REPLAY, random_steps=32, replay_ratio=0.25)},
}
_NAMES = ("return", "entropy", "critic_loss", "value_loss", "cost/effort", "multiplier/effort", "multiplier/fell")


def trace_of(case):
    options = {"env": "Pendulum-v1", "steps": 256, "envs": 4, "workers": 0, "max_episode_steps": 16, "eval_episodes": 0}
    run = tether.train(**options | CASES[case], network=tether.Network(hidden=(8,)))
    return {name: [line[name] for line in run.metrics] for name in _NAMES if name in run.metrics[0]}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_short_seeded_run_gives_its_recorded_trace(case):
    recorded = json.loads(TRACES.read_text())[case]
    found = trace_of(case)
    assert found.keys() == recorded.keys()
    for name, values in recorded.items():
        # Processors round differently, and a few updates magnify that.
        np.testing.assert_allclose(np.array(found[name], float), np.array(values, float), 2e-3, 1e-5, err_msg=name)


if __name__ == "__main__":
    lines = [f"{json.dumps(case)}: {json.dumps(trace_of(case))}" for case in CASES]
    TRACES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
