"""Measures a `Plant`: the reactor as equations against PC-Gym's own, Tether's solvers against Diffrax, and an FMU.

    python -m benchmarks.equations [FILE.fmu]

The FMU is the one that `examples/boiler.py` compiles. Without it, the stored figure for memory is kept.
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import psutil

import tether
from benchmarks import records
from benchmarks.plants import Cascade, Reactor
from tether.maths import integration

_DT = 26 / 60
_BATCH = 256
_FMU_EPISODES = 10_000


def rates(concentration, temperature, jacket):
    """The stirred tank of PC-Gym, with its default parameters."""
    reaction = 7.2e10 * jnp.exp(-8750 / temperature) * concentration
    return 1 - concentration - reaction, 350 - temperature + 5e4 / 239 * reaction + 5e4 / 23_900 * (
        jacket - temperature
    )


reactor = tether.Plant(
    lambda v: dict(zip(("Ca", "T"), rates(v.Ca, v.T, v.jacket), strict=True)),
    dt=_DT,
    duration=59 * _DT,
    states={"Ca": (0.87, 0.89), "T": (322, 325)},
    inputs={"jacket": (295, 302)},
    signals={"goal": np.repeat([0.85, 0.9, 0.87], 20)},
    observe=["Ca", "T", "goal"],
    noise={"Ca": 0.0009, "T": 0.32},
    reward="-1000 * (Ca - goal) ** 2",
)


def pcgym_episode(env, seed):
    """The states from the start, and the jacket's temperatures, under the reactor's own controller."""
    observation, _ = env.reset(seed=seed)
    states = [env.env.state[:2].copy()]
    jackets = []
    has_ended = False
    while not has_ended:
        action = Cascade().act(observation)
        observation, _, _, has_ended, _ = env.step(action)
        states.append(env.env.state[:2].copy())
        jackets.append(298.5 + 3.5 * float(action[0]))
    return np.array(states), jackets


def largest_difference(env):
    """Over five episodes, as a share of each state's range in its episode."""
    shares = []
    for seed in range(5):
        expected, jackets = pcgym_episode(env, seed)
        plant = reactor(Ca=expected[0, 0], T=expected[0, 1])
        plant.reset(seed=seed)
        infos = [plant.step([jacket])[4] for jacket in jackets]
        states = np.array([[info["Ca"], info["T"]] for info in infos])
        shares.append(np.abs(states - expected[1:]).max(0) / np.ptp(expected, axis=0))
    return float(np.max(shares))


def steps_a_second(play):
    """`play` returns the number of steps that it took. Its first call compiles, and is not timed."""
    play()
    speeds = []
    for _ in range(3):
        start = time.perf_counter()
        speeds.append(play() / (time.perf_counter() - start))
    return float(np.median(speeds))


def plain_loop(env, action):
    env.reset(seed=0)
    for _ in range(50):
        env.step(action)
    return 50


def solver_times(step):
    """The seconds that it takes to compile a batch of the reactor's steps, and then to take one."""
    arguments = np.tile([0.88, 324.0], (_BATCH, 1)), np.linspace(295, 302, _BATCH)
    start = time.perf_counter()
    compiled = jax.jit(jax.vmap(step)).lower(*arguments).compile()
    compiling = time.perf_counter() - start
    return [compiling, 1 / steps_a_second(lambda: np.asarray(compiled(*arguments)).shape[0] / _BATCH)]


def solvers():
    import diffrax

    tolerances = 1e-7 * np.array([0.02, 3.0])

    def ours(method):
        def step(state, jacket):
            def of_state(state):
                return jnp.array(rates(*state, jacket))

            return integration.integrate(method, of_state, state, jnp.array(_DT), lambda _: tolerances, 1000).state

        return step

    def theirs(solver):
        term = diffrax.ODETerm(lambda _, state, jacket: jnp.array(rates(*state, jacket)))
        options = {"stepsize_controller": diffrax.PIDController(0, tolerances), "adjoint": diffrax.ForwardMode()}
        return lambda state, jacket: (
            diffrax.diffeqsolve(term, solver, 0, _DT, _DT, state, jacket, throw=False, **options).ys
        )

    with jax.enable_x64(True):
        return {
            "explicit": [solver_times(ours(integration.EXPLICIT)), solver_times(theirs(diffrax.Tsit5()))],
            "stiff": [solver_times(ours(integration.STIFF)), solver_times(theirs(diffrax.Kvaerno5()))],
        }


def fmu_growth(path):
    """By how many megabytes this process and its children grow at most, after the first episode."""
    plant = tether.Plant.from_fmu(path, dt=10, duration=30, inputs=["firing"], observe=["supply"], reward="supply")
    sizes = []
    for seed in range(_FMU_EPISODES):
        plant.reset(seed=seed)
        for _ in range(3):
            plant.step([0.5])
        if seed % 50 in (0, 49):
            processes = [psutil.Process(), *psutil.Process().children()]
            sizes.append(sum(process.memory_info().rss for process in processes) / 1e6)
    return max(sizes) - sizes[0]


def measure(fmu):
    env = Reactor()
    policy = tether.train(reactor, tether.PPO(), steps=2000, eval_episodes=0, progress=False).policy
    limits = [tether.Limit("hot", chance=0.5, cost="T > 327")]
    stored = records.read("equations")
    return {
        "pcgym": steps_a_second(lambda: plain_loop(env, np.zeros(1))),
        "alone": steps_a_second(lambda: plain_loop(reactor, [298.5])),
        "evaluation": steps_a_second(lambda: tether.evaluate(policy, reactor, limits=limits, episodes=20_000).steps),
        "difference": largest_difference(env),
        "solvers": solvers(),
        "fmu_growth": fmu_growth(fmu) if fmu else stored[0]["fmu_growth"],
    }


def publish(result):
    def against_pcgym(name):
        return f"{result[name]:,.0f} against {result['pcgym']:,.0f}, or {result[name] / result['pcgym']:.0f}×"

    rows = [
        ["The reactor's largest difference from PC-Gym, as a share of a state's range", f"{result['difference']:.1e}"],
        ["Steps a second of `evaluate` with a network and a limit, against PC-Gym alone", against_pcgym("evaluation")],
        ["Steps a second of one `Plant` in a plain loop, against PC-Gym", against_pcgym("alone")],
    ]
    for kind, peer in (("explicit", "Tsit5"), ("stiff", "Kvaerno5")):
        compiling, stepping = np.divide(*result["solvers"][kind][::-1])
        rows.append(
            [
                f"The {kind} solver against Diffrax's {peer}",
                f"Compiles {compiling:.1f}× and steps {stepping:.1f}× as fast",
            ]
        )
    rows.append([f"Growth of memory over {_FMU_EPISODES:,} episodes of an FMU", f"{result['fmu_growth']:.0f} MB"])
    records.publish("equations", records.table(["Measure", "Result"], rows), [result])


if __name__ == "__main__":
    measured = measure(sys.argv[1] if len(sys.argv) > 1 else None) | records.circumstances()
    records.drop("equations", lambda _: True)
    records.append("equations", measured)
    publish(measured)
