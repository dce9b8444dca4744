"""The reward and the limits of a compiled plant, in a form that has a gradient.

A limit on a mean has its cost, in which each condition is smoothed. A limit on an event has a margin at each step: a
number without a unit, which is positive if that step makes the episode a breach. Verdicts never use these.

Whatever has a unit is divided by its own spread in training. The `scales` hold those spreads: the reward's, then one
for each limit's value, and then one for each difference in an inequality.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tether.envs.costs import Cost, Step
from tether.expressions.expression import Expression
from tether.expressions.smoothing import Smoothed, SmoothExpression
from tether.limits.limit import Limit
from tether.maths.differences import with_finite_differences
from tether.plants.definition import Definition
from tether.plants.formulas import Values
from tether.rollout.closed_loop import Transition

# The margin on a step that a limit does not cover, such as any but the last under a limit on the final value.
NOT_COVERED = -1e3


class SmoothStep(NamedTuple):
    reward: Float[Array, ""]
    terminated: Float[Array, ""]
    costs: Float[Array, " limit"]  # negated under a floor
    margins: Float[Array, " limit"]
    unscaled: Float[Array, " scale"]  # the quantities whose spreads are the scales


class SmoothLimits:
    def __init__(self, definition: Definition, limits: Sequence[Limit], costs: Sequence[Cost]) -> None:
        self.limits = limits
        self._definition = definition
        self._costs = costs
        formulas = definition.outputs | ({"terminated": definition.terminate} if definition.terminate else {})
        known = {name: formula.expression.text for name, formula in formulas.items() if formula.expression}
        # An output that reads an input sees it after its dead time, which the step's own values do not show.
        delayed = set(definition.delays).intersection(definition.inputs)
        known = {
            name: text
            for name, text in known.items()
            if name == "terminated" or not delayed & SmoothExpression(text, known).keys
        }
        reward = definition.reward.expression
        texts = ["terminated", reward.text if reward else "0"]
        if reward:
            known["reward"] = reward.text
        for cost in costs:
            texts.append(cost.function.text if isinstance(cost.function, Expression) else f"info[{cost.name!r}]")
        self.expressions = [SmoothExpression(text, known) for text in texts]
        counts = [expression.num_differences for expression in self.expressions]
        self._first_scales = np.cumsum([1 + len(limits), *counts]).tolist()
        self.num_scales = self._first_scales[-1]

    def __call__(self, transition: Transition, earlier_sums: Array, scales: Array, width: Any) -> SmoothStep:
        """`earlier_sums` has the sum of each of the result's `costs` over the episode's earlier steps."""

        def smoothed(index: int, step: Step) -> Smoothed:
            return self.expressions[index](step._asdict(), scales[self._first_scales[index] :], width)

        step = transition.step
        ending = smoothed(0, step)
        reward = smoothed(1, step)
        if self._definition.reward.function:
            reward = reward._replace(value=self._reward_of_function(step, ending.value))
        step = step._replace(reward=reward.value)
        is_last = step.terminated | step.truncated

        parts = [ending, reward]
        costs, margins, quantities = [], [], [reward.value]
        for index, (limit, cost) in enumerate(zip(self.limits, self._costs, strict=True)):
            parts.append(smoothed(2 + index, cost.with_tracked_keys(step, transition.tracked_costs)))
            value, margin, _ = parts[-1]
            is_on_any_cost = limit.sign > 0 and not limit.bound
            quantity = value
            if limit.on_sum and not is_on_any_cost and limit.on_event:
                quantity = limit.sign * earlier_sums[index] + value
            if margin is None or not is_on_any_cost:
                margin = limit.sign * (quantity - limit.bound) / scales[1 + index]
            covers_every_step = limit.of == "peak" or (limit.on_sum and is_on_any_cost)
            margins.append(jnp.where(transition.is_real & (covers_every_step | is_last), margin, NOT_COVERED))
            costs.append(limit.sign * value)
            quantities.append(quantity)
        return SmoothStep(
            reward=jnp.where(transition.is_real, reward.value, 0),
            terminated=jnp.where(transition.is_real, ending.value, 0),
            costs=jnp.where(transition.is_real, jnp.asarray(costs, float), 0),
            margins=jnp.asarray(margins, float),
            unscaled=jnp.asarray([*quantities, *(each for part in parts for each in part.differences)], float),
        )

    def _reward_of_function(self, step: Step, terminated: Array) -> Array:
        definition = self._definition
        count = len(definition.names)

        def reward(point: Array) -> tuple[Array, None]:
            known = dict(zip(definition.names, point, strict=False))
            known["action"], known["previous_action"] = jnp.split(point[count:-1], 2)
            known["terminated"] = point[-1]
            return definition.reward(Values(known, {}, definition.arrays, jnp), jnp)[None], None

        values = jnp.stack([step.info[name] for name in definition.names])
        point = jnp.concatenate([values, step.action, step.previous_action, terminated[None]])
        # An output has no known scale, so each step is relative to the value itself.
        scales = jax.lax.stop_gradient(jnp.where(point == 0, 1e-3, 0.1 * jnp.abs(point)))
        return with_finite_differences(reward, point, scales)[0][0]
