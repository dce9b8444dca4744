"""Tether's side of the speed benchmark: `python -m benchmarks.time_tether CASE SECONDS`."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tether
from benchmarks import tasks
from benchmarks.stopwatch import Stopwatch

CHEETAH = "HalfCheetah-v5"


def _ppo(epochs=10, minibatch=64):
    return tether.PPO(rollout=128, epochs=epochs, minibatch=minibatch, optimiser="adam")


def _trpo():
    return tether.TRPO(rollout=128, critic_epochs=10, critic_minibatch=128, critic_optimiser="adam", cg_iterations=15)


def _gymnax():
    import gymnax

    return gymnax.make("CartPole-v1")


def _waiting(algorithm, processes):
    return tasks.Waiting, algorithm, {"envs": 8 * processes, "processes": processes, "workers": 0}


TRAINING = {
    "ppo": lambda: (CHEETAH, _ppo(), {}),
    "ppo-envpool": lambda: (CHEETAH, _ppo(), {"simulator": "envpool"}),
    "trpo": lambda: (CHEETAH, _trpo(), {}),
    "trpo-limit": lambda: (CHEETAH, _trpo(), {"limits": [tether.Limit("speeding", 25, "x_velocity > 3.2")]}),
    # Its work for each step depends on the budget.
    "replay": lambda: (CHEETAH, tether.ReplayTRPO(), {"envs": None, "steps": "1M"}),
    "memory": lambda: (tasks.blind_cartpole, _ppo(minibatch=128), {"network": tether.Network(memory=64, unroll=128)}),
    "masks": lambda: ("Taxi-v4", _ppo(), {}),
    "gymnax": lambda: (_gymnax(), _ppo(epochs=4, minibatch=512), {}),
    **{f"waiting-ppo-{n}": lambda n=n: _waiting(_ppo(minibatch=128), n) for n in (1, 4)},
    **{f"waiting-trpo-{n}": lambda n=n: _waiting(tether.TRPO(rollout=128), n) for n in (1, 4)},
}


def training(case, seconds):
    env, algorithm, options = TRAINING[case]()
    watch, updating = Stopwatch(seconds), []

    def callback(line):
        updating.append(line["update_seconds"] * line["steps_per_second"] / (line["steps"] / line["update"]))
        return watch.mark(line["steps"])

    with tempfile.TemporaryDirectory() as out:
        options = {"envs": 16, "steps": "100M", "eval_episodes": 0, **options}
        tether.train(env, algorithm, out=out, callback=callback, **options)
    watch.report(updating=float(np.mean(updating[2:])))


def simulator(kind, seconds):
    """Sixteen copies on both cores with random actions: no policy, no checks and no learning."""
    from tether.envs.catalogue import adapt

    watch, actions = Stopwatch(seconds), np.random.default_rng(0).normal(0, 0.6, (128, 16, 6)).astype(np.float32)
    with contextlib.closing(adapt(CHEETAH, simulator=kind).open(16, workers=1)) as batch:
        steps = 0
        while not watch.mark(steps):
            if steps % (16 * 128 * 8) == 0:
                batch.reset(0, 0)
            for row in actions:
                batch.post(row)
                batch.simulator.step()
            steps += 16 * 128
    watch.report()


def full_buffer(seconds):
    """ReplayTRPO with its buffer filled by repeating its first steps. Also times a checkpoint, and `policy.act`."""
    import jax

    from tether.networks.policy import Policy
    from tether.storage import checkpoint
    from tether.training.plan import Options, Plan
    from tether.training.setup import set_up
    from tether.training.state import first_state
    from tether.training.step import compile_step, on_devices, open_collector

    plan = Plan(CHEETAH, tether.ReplayTRPO(), Options(steps="1M"))
    environment = plan.environment()
    setup = set_up(plan.resolved(environment), environment)
    state = on_devices(setup, first_state(setup))
    with contextlib.closing(open_collector(setup, state)) as collector:
        state = state._replace(position=collector.go_to(None)[0])
        step, watch = compile_step(setup, collector, state), Stopwatch(seconds)
        for _ in range(16):
            state, _ = step(state, lambda: False)
        buffer = state.learner.rule.buffer
        rows = np.arange(buffer.shape[0]) % int(buffer.filled)
        buffer = buffer._replace(store=jax.tree.map(lambda x: x[rows], buffer.store), filled=np.int32(len(rows)))
        rule = state.learner.rule._replace(buffer=jax.device_put(buffer))
        state = state._replace(learner=state.learner._replace(rule=rule))
        del buffer, rule
        while not watch.mark(state.progress.steps):
            state, _ = step(state, lambda: False)
        with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
            start = time.perf_counter()
            checkpoint.save(state, setup.placement, Path(folder))
            saving = time.perf_counter() - start
    policy, observation = Policy(state.controller, environment.spaces, plan.network), np.ones(17)
    policy.act(observation)
    start = time.perf_counter()
    for _ in range(5000):
        policy.act(observation)
    watch.report(checkpoint_seconds=saving, act_microseconds=(time.perf_counter() - start) / 5000 * 1e6)


if __name__ == "__main__":
    case, seconds = sys.argv[1], float(sys.argv[2])
    if case in TRAINING:
        training(case, seconds)
    elif case == "ppo-one-core":
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        training("ppo", seconds)
    elif case == "ppo-beside":
        neighbour = subprocess.Popen([sys.executable, "-m", "benchmarks.time_tether", "ppo", "600"])
        try:
            training("ppo", seconds)
        finally:
            neighbour.terminate()
            neighbour.wait()
    elif case == "replay-full":
        full_buffer(seconds)
    else:
        simulator(case.removeprefix("alone-"), seconds)
