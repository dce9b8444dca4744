"""What A2C and PPO share: actor and critic descend together, on one loss."""

from typing import Annotated, NamedTuple

import numpy as np
from jaxtyping import Array

from tether.algorithms import rule
from tether.algorithms.parts import on_policy, optimisers
from tether.algorithms.parts.on_policy import State
from tether.limits.objective import Objective
from tether.networks.distribution import Distribution
from tether.settings import Setting, record


@record
class Settings(on_policy.Settings):
    """A2C and PPO each give the optimiser and its rate their own defaults."""

    value_weight: Annotated[float, Setting("Weight of the critic's loss", low=0)] = 0.5
    optimiser: optimisers.Choice | None
    learning_rate: optimisers.LearningRate | None
    max_grad_norm: optimisers.MaxGradNorm = 0.5

    def __post_init__(self) -> None:
        optimisers.refuse_unused_rate(self)


class Losses(NamedTuple):
    loss: Array
    policy_loss: Array
    value_loss: Array


def optimiser(settings: Settings) -> optimisers.Optimiser:
    return optimisers.Optimiser(settings.optimiser, settings.learning_rate or 0.0, settings.max_grad_norm)


def init(settings: Settings, rng: np.random.Generator, problem: rule.Problem) -> State:
    state = on_policy.fresh_state(rng, problem)
    return state._replace(optimiser=optimiser(settings).init(state.model))


def joint_loss(
    settings: Settings, policy: Array, value: Array, distribution: Distribution, objective: Objective
) -> tuple[Array, Losses]:
    bonus = on_policy.entropy_bonus(distribution, settings.entropy_weight, objective)
    total = policy + settings.value_weight * value - bonus
    return total, Losses(total, policy, value)
