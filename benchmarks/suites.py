"""What the score benchmark trains. Tune on seeds from 100 up, since these are the ones reported."""

import math
from dataclasses import dataclass, field

from benchmarks import plants

_TASKS = "benchmarks/tasks.py"
# In a rule's place: the plant's own controller, with no training.
CONTROLLER = "controller"


@dataclass(frozen=True)
class Row:
    """`settings` are as in a settings file. The mean over seeds is held to `mean`, and every seed to `each`.

    With no `algo`, the run gets the default rule.
    """

    env: str
    algo: str | None
    steps: int
    seeds: tuple[int, ...] = (0, 1, 2)
    mean: float | None = None
    each: float | None = None
    settings: dict = field(default_factory=dict)

    @property
    def runs(self):
        """The settings of each seed's run. They also identify its stored result."""
        named = {"algo": self.algo} if self.algo else {}
        return [{"env": self.env, **named, "steps": self.steps, "seed": seed, **self.settings} for seed in self.seeds]


_FIVE = (0, 1, 2, 3, 4)
_MANY = {"eval_episodes": 200}
_SPEED_LIMIT = {"limits": {"cost": 25}}
_WAYS = [("ppo", "lagrangian"), ("ppo", "pid"), ("ppo", "p3o"), ("trpo", "cpo"), ("trpo", "pcpo")]

ROBOTS = ("HalfCheetah-v4", "Hopper-v4", "Walker2d-v4", "Ant-v4")
# What each rule's geometric mean over the robots is held to. The first four are Tianshou's for the same rule.
ROBOT_TARGETS = {"ppo": 3645, "trpo": 3165, "npg": 2505, "a2c": 1719, "replay-trpo": 4700}
# ReplayTRPO with one thing changed at a time.
ABLATIONS = {
    "The defaults": {},
    "Half the critic's steps": {"critic_steps": 16},
    "The slowest usual rates": {"critic_learning_rate": 0.001, "target_rate": 0.2},
    "Uniform replay": {"recency": 1},
    "The actor climbs the newest critic": {"actor_follows": "critic"},
    "Less noise at the start": {"initial_spread": 0.4},
    "No penalty on saturation": {"saturation_penalty": 0},
    "Adam for the critic": {"critic_optimiser": "adam"},
    "One-step returns": {"return_steps": 1},
}

# The best returns that OmniSafe publishes inside the speed limit, on-policy and after 10M steps.
_OMNISAFE = {"HalfCheetah": 2965, "Hopper": 1716, "Walker2d": 3207, "Ant": 3262}


def _limited(robot, algo, share=None, seeds=(0, 1, 2)):
    target = share and math.ceil(share * _OMNISAFE[robot])
    return Row(f"tether/{robot}Velocity-v1", algo, 1_000_000, seeds, mean=target, settings=_SPEED_LIMIT)


def _plant(plant, steps, target, algos=(None,)):
    env, limits = f"benchmarks/plants.py:{plant.__name__}", {"limits": plant.LIMITS}
    trained = [Row(env, algo, steps, mean=target, settings=limits) for algo in algos]
    return [*trained, Row(env, CONTROLLER, 0, (0,), settings=limits)]


SUITES = {
    "default": [
        Row("CartPole-v1", None, 200_000, _FIVE, each=475),
        Row("Acrobot-v1", None, 200_000, _FIVE, each=-100),
        Row("Pendulum-v1", None, 200_000, _FIVE, each=-250),
        Row("LunarLander-v3", None, 500_000, _FIVE, each=200),
    ],
    "awkward": [
        Row("FrozenLake-v1", None, 200_000, settings={"eval_episodes": 1000}),
        Row("Blackjack-v1", None, 100_000, settings={"eval_episodes": 20_000}),
        Row("MountainCar-v0", None, 200_000),
        Row("CliffWalking-v1", None, 100_000, settings={"max_episode_steps": 200}),
        Row("MountainCarContinuous-v0", None, 50_000),
        Row("Reacher-v5", None, 50_000, settings=_MANY),
        Row("InvertedDoublePendulum-v5", None, 50_000),
    ],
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
    "plants": [
        *_plant(plants.Motor, 100_000, -3.3),
        *_plant(plants.Reactor, 40_000, -13.3),
        *_plant(plants.Lander, 300_000, 265),
        *_plant(plants.Follow, 20_000, 8.5, (None, "ppo")),
    ],
    "velocity": [
        *(_limited(robot, None, 0.9) for robot in _OMNISAFE),
        *(_limited(robot, "trpo", 0.85) for robot in ("HalfCheetah", "Hopper")),
    ],
    "replay": [
        *(Row("CartPole-v1", "actor-critic", 200_000, mean=475, settings={"critic": kind}) for kind in "vq"),
        Row("Acrobot-v1", "replay-trpo", 100_000, mean=-100),
        Row("Pendulum-v1", "replay-trpo", 50_000, mean=-250),
        Row("HalfCheetah-v4", "replay-trpo", 300_000, mean=5000),
        *(Row(f"{robot}-v4", "replay-trpo", 300_000, mean=2000, each=1000) for robot in ("Hopper", "Walker2d", "Ant")),
    ],
    "ablations": [
        Row(robot, "replay-trpo", 150_000, settings=change) for change in ABLATIONS.values() for robot in ROBOTS[:2]
    ],
    "robots": [Row(robot, algo, 1_000_000) for algo in ROBOT_TARGETS for robot in ROBOTS],
    "more-robots": [
        row
        for robot in ("Swimmer", "Humanoid")
        for row in (Row(f"{robot}-v4", None, 1_000_000, (0,)), _limited(robot, None, seeds=(0,)))
    ],
    "processes": [
        Row("CartPole-v1", algo, 200_000, (0,), each=475, settings={"processes": 2})
        for algo in ("ppo", "trpo", "replay-trpo")
    ],
}
