"""What the process-control benchmark trains. Tune on seeds from 100 up, since 0, 1 and 2 are the ones reported."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from benchmarks.process_control import pids, plants
from examples import exchanger

SEEDS = (0, 1, 2)
# A plant of the suite is trained on for this many episodes, as the exchanger is.
_EPISODES = 400


@dataclass(frozen=True)
class Case:
    """One way of training on one plant.

    Attributes:
        pid: Makes the plant's PID controller.
        limits: The overshoot that may never be passed, and the most travel in an episode, on average.
        conditions: Turns set-points, and a load between -1 and 1, into what the plant's `script` returns.
        randomise: The arguments that are drawn for each episode. The policy is also tried at their corners.
    """

    description: str
    plant: type
    pid: Callable
    track: dict | None
    limits: dict
    steps: int
    set_point_ranges: tuple
    conditions: Callable
    from_pid: bool = True
    randomise: dict = field(default_factory=dict)


def _case_of(plant, description):
    loops = len(plant.set_point_ranges)
    return Case(
        description=description,
        plant=plant,
        pid=functools.partial(pids.PID, plant, **pids.GAINS[plant]),
        track={f"obs[{loop}]": f"obs[{loops + loop}]" for loop in range(loops)},
        limits=pids.LIMITS[plant],
        steps=_EPISODES * plant.length,
        set_point_ranges=plant.set_point_ranges,
        conditions=lambda set_points, load: (set_points, load * plant.load_size),
    )


_EXCHANGER = Case(
    description="Dead time and unmeasured loads",
    plant=exchanger.Exchanger,
    pid=exchanger.PID,
    track={"obs[1]": "obs[0]"},
    limits={"overshoot": 3.5, "travel": 60},
    steps=60_000,
    set_point_ranges=((52.0, 68.0),),
    conditions=lambda set_points, load: (set_points[0], 20 + 3 * load, 1.0),
)

TUNED_ON = {
    "Exchanger": _EXCHANGER,
    "PaperMachine": _case_of(plants.PaperMachine, "Long dead time"),
    "SurgeTank": _case_of(plants.SurgeTank, "An integrator"),
    "UnstableReactor": _case_of(plants.UnstableReactor, "An unstable plant"),
    "FourTanks": _case_of(plants.FourTanks, "Coupled loops"),
    "ConicalTank": _case_of(plants.ConicalTank, "A nonlinear gain"),
    "StickingValve": _case_of(plants.StickingValve, "A sticking valve"),
}
# Never tune on these.
SET_ASIDE = {
    "VanDeVusse": _case_of(plants.VanDeVusse, "Inverse response"),
    "WoodBerry": _case_of(plants.WoodBerry, "Coupled loops with dead times"),
    "HeaterBoard": _case_of(plants.HeaterBoard, "A slow thermal plant"),
}
EXCHANGER_VARIANTS = {
    "scratch": replace(_EXCHANGER, description="From scratch", from_pid=False, steps=150_000),
    "untracked": replace(_EXCHANGER, description="From the PID, with no `track`", track=None),
    "unlimited": replace(_EXCHANGER, description="From the PID, with no limits", limits={}),
    "scratch-unlimited": replace(
        _EXCHANGER, description="From scratch, with no limits", from_pid=False, steps=150_000, limits={}
    ),
    "randomised": replace(
        _EXCHANGER,
        description="From the PID, over gains of 0.8 to 1.2 and delays of 7 to 9",
        steps=150_000,
        randomise={"gain": (0.8, 1.2), "delay": (7, 9)},
    ),
}
CASES = TUNED_ON | SET_ASIDE | EXCHANGER_VARIANTS
