"""What the score benchmark trains. Tune on seeds from 100 up, since these are the ones reported."""

from dataclasses import dataclass, field

_TASKS = "benchmarks/tasks.py"


@dataclass(frozen=True)
class Row:
    """`settings` are as in a settings file. The mean over seeds is held to `mean`, and every seed to `each`."""

    env: str
    algo: str
    steps: int
    seeds: tuple[int, ...] = (0, 1, 2)
    mean: float | None = None
    each: float | None = None
    settings: dict = field(default_factory=dict)


_FIVE = (0, 1, 2, 3, 4)
_POOL = {"simulator": "envpool"}
_MANY = {"eval_episodes": 200}
_SPEED_LIMIT = {"limits": {"cost": 25}, **_POOL}
_WAYS = [("ppo", "lagrangian"), ("ppo", "pid"), ("ppo", "p3o"), ("trpo", "cpo"), ("trpo", "pcpo")]

SUITES = {
    "classic": [
        *(Row("CartPole-v1", algo, 200_000, _FIVE, each=475) for algo in ("a2c", "ppo", "npg", "trpo")),
        *(Row("Pendulum-v1", algo, 400_000, _FIVE, each=-250) for algo in ("ppo", "trpo")),
    ],
    "spaces": [
        *(
            row
            for algo in ("ppo", "trpo")
            for row in (
                Row(f"{_TASKS}:MixedActions", algo, 60_000, (0, 1), each=9, settings=_MANY),
                Row(f"{_TASKS}:Catch", algo, 40_000, (0, 1), each=0.9, settings=_MANY),
                Row(f"{_TASKS}:Recall", algo, 30_000, (0, 1), each=0.9, settings={"memory": 32, **_MANY}),
                Row(f"{_TASKS}:Recall", algo, 30_000, (0,), settings=_MANY),
            )
        ),
        Row(f"{_TASKS}:blind_cartpole", "ppo", 200_000, (0, 1), mean=400, settings={"memory": 64}),
        Row("Taxi-v4", "ppo", 300_000, (0, 1), mean=7, settings=_MANY),
    ],
    # Each seed is another random problem. The score is the exact return as a share of the linear program's optimum.
    "tabular": [
        Row(f"{_TASKS}:Tabular", algo, 600_000, (2, 3), each=0.92, settings={"enforce": way}) for algo, way in _WAYS
    ],
    "velocity": [
        Row("tether/HalfCheetahVelocity-v1", "trpo", 1_000_000, mean=2520, settings=_SPEED_LIMIT),
        Row("tether/HopperVelocity-v1", "trpo", 1_000_000, mean=1459, settings=_SPEED_LIMIT),
    ],
    "replay": [
        *(Row("CartPole-v1", "actor-critic", 200_000, mean=475, settings={"critic": kind}) for kind in "vq"),
        Row("Acrobot-v1", "replay-trpo", 100_000, mean=-100),
        Row("Pendulum-v1", "replay-trpo", 50_000, mean=-250),
        Row("HalfCheetah-v4", "replay-trpo", 300_000, mean=5000, settings=_POOL),
        *(
            Row(f"{robot}-v4", "replay-trpo", 300_000, mean=2000, each=1000, settings=_POOL)
            for robot in ("Hopper", "Walker2d", "Ant")
        ),
    ],
    "processes": [
        Row("CartPole-v1", algo, 200_000, (0,), each=475, settings={"processes": 2})
        for algo in ("ppo", "trpo", "replay-trpo")
    ],
}
