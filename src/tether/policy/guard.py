"""The stages of a guard, which hands control to a fallback while the plant is near trouble (Simplex switching).

`Watch` comes first in the pipeline, and decides whether the guard acts. `ShowGuard` tells the networks. `HandOver`
comes last before scaling, and puts the fallback's action in place of the policy's.

The guard's memory is the start of the controller's: whether it acted, a flag that is 1 after an episode's first step,
and the last action in the environment's units. A fallback that is outside the file writes its own action there.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from tether.errors import TetherError, counted, did_you_mean
from tether.expressions.expression import Expression
from tether.policy.pipeline import ControlStep, Memory, Stage
from tether.spaces import LAST_ACTION, Actions, Entries, Leaf, Observation, Spaces, nest

# In training, a step in which the guard acts is charged this many times the usual size of a step's reward.
CHARGE = 4.0


class Watch(Stage):
    """Decides whether the guard acts: from when `when` holds, or an input is far outside its range, until `until` does.

    Attributes:
        fallback: The expression for the fallback's action, or None if the fallback is a controller outside the file.
        leaves: Those of the observation, with None for any that only a critic sees.
        input_range: The `InputRange`, once training is over.
    """

    when: str = eqx.field(static=True)
    until: str | None = eqx.field(static=True)
    fallback: str | None = eqx.field(static=True)
    leaves: tuple[Leaf | None, ...] = eqx.field(static=True)
    entries: Entries = eqx.field(static=True)
    actions: Actions = eqx.field(static=True)
    input_range: Any = eqx.field(static=True, default=None)

    @staticmethod
    def create(spaces: Spaces, visible: tuple[int, ...], when: str, until: str | None, fallback: str | None) -> "Watch":
        leaves = tuple(leaf if index in visible else None for index, leaf in enumerate(spaces.observation))
        watch = Watch(when, until, fallback, leaves, Entries.of(spaces, visible), spaces.actions)
        example = spaces.blank((), jax.ShapeDtypeStruct)
        for subject, text in (("the guard's condition", when), ("the guard's `until`", until)):
            if text and watch._checked_size(subject, text, example, {"obs"}) != 1:
                raise TetherError(f"{subject} {text!r:.60} is not one number. Pick an entry, or use any or all.")
        size = watch._checked_size("the fallback", fallback, example, {"obs", "previous_action"}) if fallback else None
        if size not in (None, spaces.actions.size):
            raise TetherError(
                f"the fallback {fallback!r:.60} gives {counted(size or 0, 'number')}, and an action has "
                f"{spaces.actions.size}: {', '.join(spaces.actions.names):.200}."
            )
        return watch

    def _checked_size(self, subject: str, text: str, example: Observation, readable: set[str]) -> int:
        names = [name for leaf in self.entries.leaves for name in leaf.names]
        try:
            expression = _expression(text)
            unknown = [*sorted(expression.inputs - readable), *(key for key in expression.keys if key not in names)]
            if unknown:
                raise TetherError(
                    f" a deployed controller cannot see {unknown[0]}, only the observation: "
                    f"{', '.join(self.entries.names or ['obs']):.200}.{did_you_mean(unknown[0], names)}"
                )
            previous = jax.ShapeDtypeStruct((self.actions.size,), np.float32)
            return jax.eval_shape(self._evaluator(text), self._visible_parts(example), previous).size
        except TetherError as error:
            reason = str(error).removeprefix("cannot use this cost:")
            raise TetherError(f"{subject} cannot be {text!r:.60}:{reason}") from None

    @property
    def memory_size(self) -> int:
        return LAST_ACTION + self.actions.size

    def __call__(self, step: ControlStep, memory: Memory) -> tuple[ControlStep, Memory]:
        acts = self.acts(step.observation, memory).astype(jnp.float32)
        memory = jnp.concatenate([acts, memory[..., 1:]], -1)
        return step._replace(guard_memory=memory), memory

    def record(self, step: ControlStep, memory: Memory) -> Memory:
        acts = memory[..., :1]
        applied = self.actions.in_units(self.actions.clipped(step.applied_action))
        return jnp.concatenate([acts, jnp.ones_like(acts), applied], -1)

    def acts(self, observation: Observation, memory: Memory) -> Bool[Array, "*batch 1"]:
        """A condition that is NaN counts as trouble."""
        last_action = memory[..., LAST_ACTION : self.memory_size]
        is_trouble = self._value(self.when, observation, last_action) != 0
        if self.input_range and self.entries.size:
            is_trouble |= self.input_range.is_outside(self.entries.vector(observation)).any(-1, keepdims=True)
        if self.until is None:
            return is_trouble
        is_over = jnp.abs(self._value(self.until, observation, last_action)) > 0
        return is_trouble | ((memory[..., :1] > 0) & ~is_over)

    def fallback_action(self, observation: Observation, memory: Memory, own_action: Array) -> Array:
        """A raw action. For a fallback outside the file, it is the last action, which the caller then replaces."""
        has_started = memory[..., 1:LAST_ACTION] > 0
        own_in_units = self.actions.in_units(self.actions.clipped(own_action))
        action = jnp.where(has_started, memory[..., LAST_ACTION : self.memory_size], own_in_units)
        if self.fallback:
            action = self._value(self.fallback, observation, action)
        return self.actions.from_units(action)

    def _visible_parts(self, observation: Observation) -> list[Any]:
        return [part for leaf, part in zip(self.leaves, observation.parts, strict=False) if leaf]

    def _value(self, text: str, observation: Observation, previous_action: Array) -> Array:
        """The expression's value as a vector, for any leading axes."""
        evaluate = self._evaluator(text)
        for _ in previous_action.shape[:-1]:
            evaluate = jax.vmap(evaluate)
        return evaluate(self._visible_parts(observation), previous_action)

    def _evaluator(self, text: str) -> Callable[[list[Array], Array], Array]:
        expression = _expression(text)
        leaves = [leaf for leaf in self.leaves if leaf]

        def evaluate(parts: list[Array], previous_action: Array) -> Array:
            pairs = zip(leaves, parts, strict=True)
            named = {name: part[index] for leaf, part in pairs for index, name in enumerate(leaf.names)}
            inputs = {"obs": nest(leaves, parts), "info": named, "previous_action": previous_action}
            return jnp.ravel(jnp.asarray(expression.array(inputs, jnp), jnp.float32))

        return evaluate


def _expression(text: str) -> Expression:
    """An expression may not be a bare list, and the action of several actuators is one."""
    return Expression(f"+[{text}]" if "," in text else text)


class ShowGuard(Stage):
    """Shows the networks whether the guard acts. A critic then knows which steps the policy's action did not affect."""

    @property
    def added_inputs(self) -> int:
        return 1

    def __call__(self, step: ControlStep, memory: Memory) -> tuple[ControlStep, Memory]:
        return step._replace(network_input=step.network_input.with_added_part(step.guard_memory[..., :1])), memory


class HandOver(Stage):
    """Applies the fallback's action wherever the guard acts."""

    watch: Watch

    def __call__(self, step: ControlStep, memory: Memory) -> tuple[ControlStep, Memory]:
        fallback_action = self.watch.fallback_action(step.observation, step.guard_memory, step.applied_action)
        action = jnp.where(step.guard_memory[..., :1] > 0, fallback_action, step.applied_action)
        return step._replace(applied_action=action), memory
