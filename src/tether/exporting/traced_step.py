"""A controller's step with the inputs and outputs of an exported file. C and ONNX are translated from its trace."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tether.exporting.interface import Interface, Port
from tether.policy.controller import Controller
from tether.policy.explorers import Explorer
from tether.policy.policy import Policy
from tether.spaces import Observation


class Inputs(NamedTuple):
    """Whatever a policy does not take is None. The rest are in the order of `Interface.inputs`."""

    parts: tuple[Any, ...]
    mask: Any
    memory: Any
    noise: Any


def traced_dtype(port: Port) -> str:
    """JAX works with 32 bits."""
    return "int32" if port.dtype == "int64" else port.dtype


def input_shapes(policy: Policy, interface: Interface, batch: tuple[Any, ...]) -> Inputs:
    parts = tuple(interface.observations.get(index) for index in range(len(policy.spaces.observation)))
    ports = Inputs(parts, interface.mask, interface.memory, interface.noise)
    return jax.tree.map(lambda port: jax.ShapeDtypeStruct((*batch, *port.shape), traced_dtype(port)), ports)


def outputs(controller: Controller, inputs: Inputs) -> list[Any]:
    """Each leaf of the action in the environment's units, and then the next memory if there is any."""
    explorer = Explorer(controller)
    observation = Observation(inputs.parts, inputs.mask)
    memory = inputs.memory
    if memory is None:
        memory = jnp.zeros((*controller.actor.batch_shape(observation), 0))
    with jax.named_scope("Noise"):
        variates = None if inputs.noise is None else explorer.variates(inputs.noise)
    step, next_memory = explorer.step(observation, memory, variates)
    return [*step.environment_action] if inputs.memory is None else [*step.environment_action, next_memory]
