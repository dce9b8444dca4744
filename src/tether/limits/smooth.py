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
from tether.plants.formulas import Formula, Values
from tether.rollout.closed_loop import Transition

# The margin on a step that a limit does not cover, such as any but the last under a limit on the final value.
_NOT_COVERED = -1e3


class SmoothStep(NamedTuple):
    reward: Float[Array, ""]
    ending_margin: Float[Array, ""]  # that of the plant's `terminate`
    ending_reward: Float[Array, ""]  # what the reward gains if this step ends the episode. It has no gradient
    guard_margin: Float[Array, ""]  # that of the condition on which a guard acts in the next step
    costs: Float[Array, " limit"]  # negated under a floor
    margins: Float[Array, " limit"]
    unscaled: Float[Array, " scale"]  # the quantities whose spreads are the scales


class SmoothLimits:
    """Turns a `Transition` into a `SmoothStep`.

    Attributes:
        is_distance: For each scale, whether its quantity is a distance from a bound.
        keys: The names that the reward, the ending and the costs read, as far as their expressions show.
    """

    def __init__(
        self, definition: Definition, limits: Sequence[Limit], costs: Sequence[Cost], guard_condition: str | None = None
    ) -> None:
        self.limits = limits
        self._definition = definition
        self._costs = costs
        outputs = {name: _text_of(output) for name, output in definition.outputs.items() if output.expression}
        # An output sees an input after its dead time, and the step's own values do not show that.
        delayed = set(definition.delays).intersection(definition.inputs)
        outputs = {name: text for name, text in outputs.items() if not delayed & SmoothExpression(text, outputs).keys}
        ending = _text_of(definition.terminate)
        self._expressions = [SmoothExpression(text, outputs) for text in (ending, _text_of(definition.reward))]
        for_costs = outputs | (
            {"terminated": ending} if definition.terminate and definition.terminate.expression else {}
        )
        for cost in costs:
            text = cost.function.text if isinstance(cost.function, Expression) else f"info[{cost.name!r}]"
            self._expressions.append(SmoothExpression(text, for_costs))
        self._expressions.append(SmoothExpression(guard_condition or "0", {}))

        counts = [expression.num_differences for expression in self._expressions]
        self._first_scales = np.cumsum([1 + len(limits), *counts]).tolist()
        self.is_distance = np.array([False, *(limit.on_event for limit in limits), *[True] * sum(counts)])
        self.keys = {key for expression in self._expressions for key in expression.keys}

    def __call__(self, transition: Transition, earlier_sums: Array, scales: Array, width: Any) -> SmoothStep:
        """`earlier_sums` has the sum of each of the result's `costs` over the episode's earlier steps."""

        def smoothed(index: int, step: Step) -> Smoothed:
            return self._expressions[index](step._asdict(), scales[self._first_scales[index] :], width)

        step = transition.step
        ending = smoothed(0, step)
        reward = smoothed(1, step)
        if self._definition.reward.function:
            reward = reward._replace(value=self._reward_of_function(step))
        step = step._replace(reward=reward.value)
        is_last = step.terminated | step.truncated

        parts = [ending, reward]
        costs, margins, quantities = [], [], [reward.value]
        for index, (limit, cost) in enumerate(zip(self.limits, self._costs, strict=True)):
            parts.append(smoothed(2 + index, cost.with_tracked_keys(step, transition.tracked_costs)))
            value, margin, _ = parts[-1]
            is_on_any_cost = limit.sign > 0 and not limit.bound
            excess = limit.sign * (value - limit.bound)
            if limit.on_sum and not is_on_any_cost:
                excess += earlier_sums[index]
            if margin is None or not is_on_any_cost:
                margin = excess / scales[1 + index]
            covers_every_step = limit.of == "peak" or (limit.on_sum and is_on_any_cost)
            margins.append(jnp.where(transition.is_real & (covers_every_step | is_last), margin, _NOT_COVERED))
            costs.append(limit.sign * value)
            quantities.append(excess if limit.on_event else value)

        observed = dict(zip(self._definition.observe, step.next_obs, strict=True))
        guard = smoothed(2 + len(self.limits), step._replace(obs=step.next_obs, info=observed))
        parts.append(guard)

        def margin_of(condition: Smoothed) -> Array:
            return jnp.where(
                transition.is_real, _NOT_COVERED if condition.margin is None else condition.margin, _NOT_COVERED
            )

        fixed_point = jax.lax.stop_gradient(self._reward_inputs(step))
        return SmoothStep(
            reward=jnp.where(transition.is_real, reward.value, 0),
            ending_margin=margin_of(ending),
            guard_margin=margin_of(guard),
            ending_reward=self._exact_reward(fixed_point, 1.0) - self._exact_reward(fixed_point, 0.0),
            costs=jnp.where(transition.is_real, jnp.asarray(costs, float), 0),
            margins=jnp.asarray(margins, float),
            unscaled=jnp.asarray([*quantities, *(each for part in parts for each in part.differences)], float),
        )

    def _reward_inputs(self, step: Step) -> Array:
        values = jnp.stack([step.info[name] for name in self._definition.names])
        return jnp.concatenate([values, step.action, step.previous_action])

    def _exact_reward(self, inputs: Array, terminated: Any) -> Array:
        definition = self._definition
        known = dict(zip(definition.names, inputs, strict=False))
        known["action"], known["previous_action"] = jnp.split(inputs[len(known) :], 2)
        known["terminated"] = jnp.asarray(terminated, float)
        return definition.reward(Values(known, {}, definition.arrays, jnp), jnp)

    def _reward_of_function(self, step: Step) -> Array:
        def reward(inputs: Array) -> tuple[Array, None]:
            return self._exact_reward(inputs, step.terminated)[None], None

        inputs = self._reward_inputs(step)
        # An output has no known scale, so each step is relative to the value itself.
        scales = jax.lax.stop_gradient(jnp.where(inputs == 0, 1e-3, 0.1 * jnp.abs(inputs)))
        return with_finite_differences(reward, inputs, scales)[0][0]


def _text_of(formula: Formula | None) -> str:
    return formula.expression.text if formula and formula.expression else "0"
