"""The stages from which a deployed controller is built.

A controller is a pipeline: its input stages, normalisation, the network, its output stages, and scaling.
Each stage is a pure function that is written once, in JAX.
Training calls that function, and everything else is translated from its trace:
the NumPy code that `Policy.act` and the workers run, the C file, and the ONNX model.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tether.spaces import Actions, Observation

Memory = Float[Array, "*batch size"]


class ControlStep(NamedTuple):
    """What is known of one control step. Each stage fills in or changes some of the fields.

    Actions are raw: one vector, in which -1 and 1 are the bounds of a continuous entry (see `Actions`).
    """

    observation: Observation  # as the environment gave it
    network_input: Observation  # the input stages change this, or add parts to it
    guard_memory: Any = None  # see `guard.py`. Its first entry says whether the guard acts in this step
    base_action: Any = None  # the action of a linear law, to which the network's correction is added
    correction_scale: Any = None  # that correction is the network's output times this
    distribution: Any = None  # of the network's actions; its logits are not normalised
    action: Any = None  # what was chosen from that distribution, which is what an algorithm learns about
    applied_action: Any = None  # the output stages change this
    environment_action: tuple[Array, ...] = ()  # the applied action in the environment's units, for each leaf


class Stage(eqx.Module):
    """One stage of a controller. Its arrays are stored in the policy file, and its static fields are not."""

    @property
    def memory_size(self) -> int:
        """How many numbers it keeps from one step to the next. They are zero at the start of an episode."""
        return 0

    @property
    def added_inputs(self) -> int:
        """The length of the vector that it adds to the network's input, if it adds one."""
        return 0

    @abc.abstractmethod
    def __call__(self, step: ControlStep, memory: Memory) -> tuple[ControlStep, Memory]:
        """Give the changed step and this stage's next memory. The arrays may have any leading axes."""

    def record(self, step: ControlStep, memory: Memory) -> Memory:
        """Complete the next memory, once the later stages have decided which action is applied."""
        return memory

    def overridden(self, memory: Memory, applied_action: Array) -> Memory:
        """The memory as it should be, given that a guard applied this action in place of the one that was recorded."""
        return memory


def run_stages(stages: Sequence[Stage], step: ControlStep, memory: Memory) -> tuple[ControlStep, list[Memory]]:
    """Run the stages in order. `memory` holds the memory of each, one after another."""
    next_memories = []
    start = 0
    for stage in stages:
        stop = start + stage.memory_size
        # The name becomes a comment in the exported C.
        with jax.named_scope(type(stage).__name__):
            step, next_memory = stage(step, memory[..., start:stop])
        next_memories.append(next_memory)
        start = stop
    return step, next_memories


def run_pipeline(stages: Sequence[Stage], step: ControlStep, memory: Memory) -> tuple[ControlStep, Memory]:
    """Run all the stages of a controller, and then let each of them record the finished step."""
    step, next_memories = run_stages(stages, step, memory)
    recorded = [memory[..., :0]]  # there may be no stages
    for stage, next_memory in zip(stages, next_memories, strict=True):
        with jax.named_scope(type(stage).__name__):
            recorded.append(stage.record(step, next_memory))
    return step, jnp.concatenate(recorded, -1)


class Normalise(Stage):
    """Standardises the network's input by the statistics of training."""

    normaliser: Callable[[Observation], Observation]

    def __call__(self, step: ControlStep, memory: Memory) -> tuple[ControlStep, Memory]:
        return step._replace(network_input=self.normaliser(step.network_input)), memory


class RunNetwork(Stage):
    """Runs the actor, and lets `choose` take an action from its distribution."""

    actor: Any
    choose: Callable[[Any], Array] = eqx.field(static=True)

    @property
    def memory_size(self) -> int:
        return self.actor.torso.memory_size

    def __call__(self, step: ControlStep, memory: Memory) -> tuple[ControlStep, Memory]:
        distribution, memory = self.actor.unnormalised_step(step.network_input, memory)
        action = self.choose(distribution)
        return step._replace(distribution=distribution, action=action, applied_action=action), memory


class Squash(Stage):
    """Brings a continuous action inside its bounds with a tanh."""

    def __call__(self, step: ControlStep, memory: Memory) -> tuple[ControlStep, Memory]:
        return step._replace(applied_action=jnp.tanh(step.applied_action)), memory


class Clip(Stage):
    """Clips a continuous action to its bounds."""

    actions: Actions = eqx.field(static=True)

    def __call__(self, step: ControlStep, memory: Memory) -> tuple[ControlStep, Memory]:
        return step._replace(applied_action=self.actions.clipped(step.applied_action)), memory


class Scale(Stage):
    """Converts the action to the environment's units. It comes last, so no stage can pass the actuator's bounds."""

    actions: Actions = eqx.field(static=True)

    def __call__(self, step: ControlStep, memory: Memory) -> tuple[ControlStep, Memory]:
        return step._replace(environment_action=self.actions.decode(step.applied_action)), memory
