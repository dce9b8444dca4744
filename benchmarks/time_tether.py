"""Tether's side of the speed benchmark: `python -m benchmarks.time_tether CASE SECONDS`."""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tether
from benchmarks import tasks, time_bare
from benchmarks.stopwatch import Stopwatch, report_speed

CHEETAH, _STEPS = "HalfCheetah-v5", ("even", "uneven")


def _ppo(epochs=10, minibatch=64):
    return tether.PPO(rollout=128, epochs=epochs, minibatch=minibatch, optimiser="adam")


def _trpo():
    return tether.TRPO(rollout=128, critic_epochs=10, critic_minibatch=128, critic_optimiser="adam", cg_iterations=15)


def _gymnax():
    import gymnax

    return gymnax.make("CartPole-v1")


def _remote(envs):
    # Stating the history skips the search for dead time, which takes long here and is not timed.
    return tasks.Remote, None, {"envs": envs, "steps": "1M", "network": tether.Network(history=0)}


def _waiting(algorithm, processes):
    return tasks.Waiting, algorithm, {"envs": 8 * processes, "processes": processes, "workers": 0}


TRAINING = {
    "ppo": lambda: (CHEETAH, _ppo(), {}),
    "ppo-envpool": lambda: (CHEETAH, _ppo(), {"simulator": "envpool"}),
    "trpo": lambda: (CHEETAH, _trpo(), {}),
    "trpo-limit": lambda: (CHEETAH, _trpo(), {"limits": [tether.Limit("speeding", 25, "x_velocity > 3.2")]}),
    # Its work for each step depends on the budget.
    "replay": lambda: (CHEETAH, tether.ReplayTRPO(), {"envs": None, "steps": "1M"}),
    "ppo-default": lambda: (CHEETAH, tether.PPO(), {"envs": None}),
    "trpo-default": lambda: (CHEETAH, tether.TRPO(), {"envs": None}),
    "cartpole-default": lambda: ("CartPole-v1", None, {"envs": None}),
    **{f"remote-{n}": lambda n=n: _remote(n) for n in (1, 16)},
    **{
        method: lambda method=method: (tasks.Solving, _ppo(), {"env_args": {"uneven": method != "even"}})
        for method in _STEPS
    },
    "memory": lambda: (tasks.blind_cartpole, _ppo(minibatch=128), {"network": tether.Network(memory=64, unroll=128)}),
    "masks": lambda: ("Taxi-v4", _ppo(), {}),
    "gymnax": lambda: (_gymnax(), _ppo(epochs=4, minibatch=512), {}),
    **{f"waiting-ppo-{n}": lambda n=n: _waiting(_ppo(minibatch=128), n) for n in (1, 4)},
    **{f"waiting-trpo-{n}": lambda n=n: _waiting(tether.TRPO(rollout=128), n) for n in (1, 4)},
}


def training(case, seconds, warm=2):
    env, algorithm, options = TRAINING[case]()
    watch, updating = Stopwatch(seconds, warm), []

    def callback(line):
        updating.append(line["update_seconds"] * line["steps_per_second"] / (line["steps"] / line["update"]))
        return watch.mark(line["steps"])

    with tempfile.TemporaryDirectory() as out:
        options = {"envs": 16, "steps": "100M", "eval_episodes": 0, **options}
        tether.train(env, algorithm, out=out, callback=callback, **options)
    watch.report(updating=float(np.mean(updating[2:])))


def whole_run():
    """A run of 100,000 steps, timed from the call of `train` to its return."""
    train, algorithm = tether.train, _ppo()
    start = time.perf_counter()
    run = train(CHEETAH, algorithm, envs=16, steps=100_000, eval_episodes=0)
    report_speed(run.steps, start)


def verdict(name):
    """The whole of `evaluate`, with its checks."""
    env, controller, cost, episodes = time_bare.controlled(name)
    evaluate, limits = tether.evaluate, [tether.Limit("limit", at_most=0, cost=cost)]
    start = time.perf_counter()
    report_speed(evaluate(controller, env, limits=limits, episodes=episodes).lengths.sum(), start)


@contextlib.contextmanager
def _collecting(env, algorithm, limits=(), **options):
    from tether.training.plan import Options, Plan
    from tether.training.setup import set_up
    from tether.training.state import first_state
    from tether.training.step import on_devices, open_collector

    plan = Plan(env, algorithm, Options(**options), limits=tuple(limits))
    environment = plan.environment()
    setup = set_up(plan.resolved(environment), environment)
    state = on_devices(setup, first_state(setup))
    with contextlib.closing(open_collector(setup, state)) as collector:
        yield setup, collector, state._replace(position=collector.go_to(None)[0])


def collecting(seconds):
    """The same environments through the policy, the checks and the rollout, with no update."""
    with _collecting(tasks.Spring, _ppo(), envs=16) as (_, collector, state):
        watch, steps, position = Stopwatch(seconds), 0, state.position
        while not watch.mark(steps):
            _, more, position, _ = collector.collect(state.explorer, position, steps, 10**9, lambda: False)
            steps += more
    watch.report()


def full_buffer(seconds):
    """ReplayTRPO with its buffer filled by repeating its first steps. Also times a checkpoint, and `policy.act`."""
    import jax

    from tether.policy.policy import Policy
    from tether.storage import checkpoint
    from tether.training.step import RolloutStep

    with _collecting(CHEETAH, tether.ReplayTRPO(), steps="1M") as (setup, collector, state):
        step, watch = RolloutStep(setup, collector, state), Stopwatch(seconds)
        for _ in range(16):
            state, _ = step(state, lambda: False)
        buffer = state.learner.algorithm_state.buffer
        rows = np.arange(buffer.shape[0]) % int(buffer.filled)
        buffer = buffer._replace(store=jax.tree.map(lambda x: x[rows], buffer.store), filled=np.int32(len(rows)))
        algorithm_state = state.learner.algorithm_state._replace(buffer=jax.device_put(buffer))
        state = state._replace(learner=state.learner._replace(algorithm_state=algorithm_state))
        del buffer, algorithm_state
        while not watch.mark(state.progress.steps):
            state, _ = step(state, lambda: False)
        with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
            start = time.perf_counter()
            checkpoint.save(state, setup.placement, Path(folder))
            saving = time.perf_counter() - start
    policy, observation = Policy(state.controller, setup.environment.spaces, setup.plan.network), np.ones(17)
    policy.act(observation)
    start = time.perf_counter()
    for _ in range(5000):
        policy.act(observation)
    watch.report(checkpoint_seconds=saving, act_microseconds=(time.perf_counter() - start) / 5000 * 1e6)


if __name__ == "__main__":
    case, seconds = sys.argv[1], float(sys.argv[2])
    if case in TRAINING:
        training(case, seconds)
    elif case == "collecting":
        collecting(seconds)
    elif case == "ppo-whole":
        whole_run()
    elif case.startswith("verdict-"):
        verdict(case.removeprefix("verdict-"))
    elif case == "ppo-beside":
        neighbour = subprocess.Popen([sys.executable, "-m", "benchmarks.time_tether", "ppo", "600"])
        try:
            training("ppo", 2 * seconds, warm=10)
        finally:
            neighbour.terminate()
            neighbour.wait()
    else:
        full_buffer(seconds)
