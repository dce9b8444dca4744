"""What the score benchmark trains. Tune on seeds from 100 up, since these are the ones reported."""

import math
from dataclasses import dataclass, field, replace

from benchmarks import limited_tasks, plants, workshop

_TASKS = "benchmarks/tasks.py"
# In an algorithm's place: the plant's own controller, with no training.
CONTROLLER = "controller"
# Likewise: actions drawn uniformly.
RANDOM = "random"
# What a run may start from, which is made first.
LOGGED, SLOW = "50 logged episodes", "a slow policy"


@dataclass(frozen=True)
class Row:
    """`settings` are as in a settings file. The mean over seeds is held to `mean`, and every seed to `each`, or to a
    share `of_median`.

    With no `algo`, the run gets the default algorithm.
    """

    env: str
    algo: str | None
    steps: int
    seeds: tuple[int, ...] = (0, 1, 2)
    mean: float | None = None
    each: float | None = None
    settings: dict = field(default_factory=dict)
    of_median: float | None = None

    @property
    def runs(self):
        """The settings of each seed's run. They also identify its stored result."""
        named = {"algo": self.algo} if self.algo else {}
        return [{"env": self.env, **named, "steps": self.steps, "seed": seed, **self.settings} for seed in self.seeds]


_FIVE = (0, 1, 2, 3, 4)
_MANY = {"eval_episodes": 200}
_COST_LIMIT = {"limits": {"cost": 25}}
_CONSTRAINT_METHODS = [("ppo", "lagrangian"), ("ppo", "pid"), ("ppo", "p3o"), ("trpo", "cpo"), ("trpo", "pcpo")]

ROBOTS = ("HalfCheetah-v4", "Hopper-v4", "Walker2d-v4", "Ant-v4")
# Tianshou's geometric means over them, and what each of our algorithms is held to.
PUBLISHED = {"ppo": 3645, "trpo": 3165, "npg": 2505, "a2c": 1719, "replay-trpo": "5957 (SAC)"}
ROBOT_TARGETS = PUBLISHED | {"replay-trpo": 6000}


@dataclass(frozen=True)
class Task:
    """One of the wide suite. It scores 0 at random, and 1 at the best known return: `best`, or any stored run above."""

    kind: str
    env: str
    steps: int
    episodes: int
    best: float = -math.inf
    settings: dict = field(default_factory=dict)

    def row(self, algo, **changes):
        settings = {"eval_episodes": self.episodes, **self.settings, **changes}
        if algo == RANDOM:
            return Row(self.env, algo, 0, (0,), settings=settings)
        return Row(self.env, algo, self.steps, settings=settings)


_PLANTS, _WORKSHOP, _ENVPOOL = "benchmarks/plants.py:", "benchmarks/workshop.py:", {"simulator": "envpool"}
# The robots' best returns are FlashSAC's after 1M steps, and the plants' their controllers'. Reacher and BipedalWalker
# have Gymnasium's marks for solved. The warehouse's and the battery's are optimal. DeepMind's tasks pay at most 1,000.
TUNED_ON = [
    Task("A gait", "HalfCheetah-v4", 100_000, 20, 14_465),
    Task("A gait that can fall", "Hopper-v4", 100_000, 20, 4064),
    Task("A gait with many joints", "Ant-v4", 100_000, 20, 7590),
    Task("A gait from the ground", "WalkerWalk-v1", 100_000, 20, 1000, _ENVPOOL),
    Task("Precise reaching", "Reacher-v4", 50_000, 300, -3.75),
    Task("A sparse goal", "MountainCarContinuous-v0", 30_000, 20),
    Task("Fast tracking", _PLANTS + "Motor", 30_000, 100, -2.11),
    Task("Process control", _PLANTS + "Reactor", 10_000, 50),
    Task("Landing", _PLANTS + "Lander", 100_000, 100, 283),
    Task("Inventory", _WORKSHOP + "Stock", 30_000, 300, workshop.Stock.best()),
    Task("Noise", _WORKSHOP + "Gusts", 20_000, 300),
]
# Never tune on these.
SET_ASIDE = [
    Task("A gait", "BipedalWalker-v3", 100_000, 20, 300),
    Task("Pushing an object", "Pusher-v5", 100_000, 100),
    Task("A sparse goal", "BallInCupCatch-v1", 50_000, 20, 1000, _ENVPOOL),
    Task("Slow process control", _WORKSHOP + "Tanks", 30_000, 300),
    Task("Long episodes of trade", _WORKSHOP + "Battery", 50_000, 50, workshop.Battery.best()),
]
WIDE = {"wide": TUNED_ON, "set-aside": SET_ASIDE}
# The algorithms that the wide suite compares. None is the default.
COMPARED = None, "sac"

_HEATER = "examples/heater.py:Heater"
_HEATER_LIMITS = {"limits": {"scorch": {"at_most": 0, "cost": "element > 130"}, "energy": {"at_most": 5}}}


def _fast(task, algo, steps, seeds=(0, 1, 2), each=None):
    env = f"benchmarks/limited_tasks.py:{task.__name__}"
    return Row(env, algo, steps, seeds, each=each, settings={"limits": task.LIMITS, "workers": 0})


@dataclass(frozen=True)
class Ablation:
    """Some rows with one ingredient left out, by giving some of Tether's constants these values."""

    ingredient: str
    rows: list[Row]
    constants: dict

    def changed(self, row):
        return replace(row, settings={**row.settings, "constants": self.constants})


_DESCENT = _fast(limited_tasks.Descent, "ppo", 200_000)
_UNICYCLE = _fast(limited_tasks.Unicycle, "trpo", 200_000)
_LOAD = _fast(limited_tasks.Load, "ppo", 100_000)
_OVERLOAD = _fast(limited_tasks.Overload, None, 20_000)
_FOLLOW = Row(_PLANTS + "Follow", "ppo", 20_000, mean=8.5, settings={"limits": plants.Follow.LIMITS})
_FRESH_HEATER = Row(_HEATER, None, 40_000, settings=_HEATER_LIMITS)
_STARTED_HEATER = Row(
    _HEATER, None, 40_000, settings={**_HEATER_LIMITS, "start_from": "examples/heater.py:thermostat", "linear": False}
)
ABLATIONS = [
    Ablation("The margin of the target", [_LOAD, _DESCENT], {"limits.targets._MARGIN_STANDARD_ERRORS": 0}),
    Ablation("The ramp", [_DESCENT, _FRESH_HEATER], {"limits.multipliers._RAMP_EXPONENT": 0}),
    Ablation("The ramp's start at 1", [_OVERLOAD], {"limits.multipliers._FIRST_EVENT_CAP": 0}),
    Ablation("The cap on a violation", [_DESCENT, _FOLLOW], {"limits.multipliers._MAX_VIOLATION": 1e9}),
    Ablation("The absorbing state", [_DESCENT], {"limits.learned_costs._FAILURE_CHARGE": 0}),
    Ablation("The evenly spaced candidates", [_LOAD, _UNICYCLE], {"training.candidates._KEPT_PERIODS": 1}),
    Ablation("The pull towards the start", [_STARTED_HEATER], {"training.warm_start._INITIAL_PULL": 0}),
]

# From 85% to 95% of the best returns that OmniSafe publishes inside the speed limit, on-policy and after 10M steps.
_UNDER_THE_LIMIT = {"HalfCheetah": 2669, "Hopper": 1545, "Walker2d": 2887, "Ant": 3100, "Humanoid": 5600}


def _limited(robot, algo, target=None):
    return Row(f"tether/{robot}Velocity-v1", algo, 1_000_000, mean=target, settings=_COST_LIMIT)


def _plant(plant, steps, target, algos=(None,)):
    env, limits = f"benchmarks/plants.py:{plant.__name__}", {"limits": plant.LIMITS}
    trained = [Row(env, algo, steps, mean=target, settings=limits) for algo in algos]
    return [*trained, Row(env, CONTROLLER, 0, (0,), settings=limits)]


def _started(plant, steps):
    """A fresh run, one from the controller in as many steps, and one from the controller's logs in a third of them."""
    env, limits = _PLANTS + plant.__name__, {"limits": plant.LIMITS}
    return [
        Row(env, None, steps, settings=limits),
        Row(env, None, steps, settings={**limits, "start_from": _PLANTS + plants.CONTROLLERS[plant].__name__}),
        Row(env, None, steps // 3, settings={**limits, "logs": LOGGED}),
    ]


SUITES = {
    "default": [
        Row("CartPole-v1", None, 200_000, _FIVE, each=475),
        Row("Acrobot-v1", None, 200_000, _FIVE, each=-100),
        Row("Pendulum-v1", None, 200_000, _FIVE, each=-250),
        Row("LunarLander-v3", None, 500_000, _FIVE, each=200),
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
        Row(f"{_TASKS}:Tabular", algo, 600_000, (2, 3), each=0.92, settings={"enforce": method})
        for algo, method in _CONSTRAINT_METHODS
    ],
    "plants": [
        *_plant(plants.Motor, 100_000, -3.3),
        *_plant(plants.Reactor, 40_000, -13.3),
        *_plant(plants.Lander, 300_000, 265),
        *_plant(plants.Follow, 20_000, 8.5, (None, "ppo")),
    ],
    "enforcement": [
        _fast(limited_tasks.Load, None, 100_000, tuple(range(10)), each=round(0.9 * limited_tasks.Load.best(), 2)),
        _LOAD,
        _OVERLOAD,
        _DESCENT,
        _UNICYCLE,
    ],
    "starts": [
        _FRESH_HEATER,
        _STARTED_HEATER,
        *_started(plants.Motor, 100_000),
        *_started(plants.Reactor, 40_000),
        *_started(plants.Lander, 300_000),
        Row("tether/HalfCheetahVelocity-v1", None, 300_000, settings={**_COST_LIMIT, "start_from": SLOW}),
    ],
    "velocity": [
        *(_limited(robot, None, target) for robot, target in _UNDER_THE_LIMIT.items()),
        _limited("HalfCheetah", "trpo", 2521),
        _limited("Hopper", "trpo", 1400),
    ],
    "replay": [
        *(Row("CartPole-v1", "actor-critic", 200_000, mean=475, settings={"critic": kind}) for kind in "vq"),
        Row("Acrobot-v1", "replay-trpo", 100_000, mean=-100),
        Row("Pendulum-v1", "replay-trpo", 50_000, mean=-250),
    ],
    "ten-seeds": [Row(robot, None, 300_000, tuple(range(10)), of_median=0.5) for robot in ROBOTS[:2]],
    "hazards": [Row("benchmarks/hazards.py:point_goal", None, 2_000_000, (0, 1), mean=18, settings=_COST_LIMIT)],
    **{name: [task.row(algo) for task in tasks for algo in (RANDOM, *COMPARED)] for name, tasks in WIDE.items()},
    "ablations": [each for ablation in ABLATIONS for row in ablation.rows for each in (row, ablation.changed(row))],
    "robots": [Row(robot, algo, 1_000_000) for algo in ROBOT_TARGETS for robot in ROBOTS],
    "processes": [
        Row("CartPole-v1", algo, 200_000, (0,), each=475, settings={"processes": 2})
        for algo in ("ppo", "trpo", "replay-trpo")
    ],
}
