"""Natural policy gradient (Kakade 2001): the full natural step, unchecked."""

from typing import ClassVar

import numpy as np
from jaxtyping import Array

from tether.algorithms import rule
from tether.algorithms.parts import natural, on_policy
from tether.algorithms.parts.on_policy import State
from tether.experience.rollout import Rollout
from tether.limits.objective import Objective
from tether.settings import record


@record
class NPG(natural.Settings):
    """Natural policy gradient."""

    name: ClassVar[str] = "npg"
    enforceable: ClassVar[tuple[str, ...]] = ("advantages", "step")
    usual: ClassVar[rule.Usual] = on_policy.USUAL

    def init(self, rng: np.random.Generator, problem: rule.Problem) -> State:
        return natural.init(self, rng, problem)

    def update(
        self, state: State, rollout: Rollout, key: Array, objective: Objective, progress: Array
    ) -> tuple[State, natural.Report]:
        return natural.update(self, None, state, rollout, key, objective, progress)
