"""Policies with random weights, over every kind of space."""

import dataclasses

import equinox as eqx
import jax
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from tether.envs.gymnasium_spaces import describe
from tether.maths.moments import Moments
from tether.policy.controller import Controller
from tether.policy.networks.network import Network
from tether.policy.policy import Policy

VECTOR, TORQUES = Box(-3, 3, (4,)), Box(-2, 2, (2,))


def pixels(*shape):
    return Box(0, 255, shape, np.uint8)


def make(
    observations=VECTOR, actions=TORQUES, *, masked=False, samples=False, squashed=False, varying=False, **settings
):
    """A policy with random weights and statistics."""
    rng, spaces = np.random.default_rng(0), describe(observations, actions, has_mask=masked)
    network = Network(**{"hidden": (8,), **settings})
    controller = jax.device_get(Controller.create(rng, spaces, network, squashed=squashed, state_dependent_std=varying))

    def shaken(array):
        size = 1 / np.sqrt(array.shape[0]) if array.ndim == 2 else 0.1
        return (array + size * rng.standard_normal(array.shape)).astype(np.float32)

    def statistics(moments):
        draws = rng.uniform(0.5, 2, (2, *moments.mean.shape)).astype(np.float32)
        return Moments(np.float32(100), np.asarray(draws[0]), np.asarray(draws[1]))

    normaliser = dataclasses.replace(
        controller.normaliser, moments=tuple(x and statistics(x) for x in controller.normaliser.moments)
    )
    controller = Controller(jax.tree.map(shaken, controller.actor), normaliser, squashed=squashed)
    return Policy(controller, spaces, network, samples)


def with_head(policy, weight, bias):
    head = policy.controller.actor.head
    values = (np.full_like(head.weight, weight), np.array(bias, np.float32))
    controller = eqx.tree_at(lambda x: (x.actor.head.weight, x.actor.head.bias), policy.controller, values)
    return Policy(controller, policy.spaces, policy.network)


def flat(value, name):
    """A nested value, by the names that the manual gives its leaves."""
    if not isinstance(value, dict | tuple):
        return {name: value}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for step, child in children for key, leaf in flat(child, f"{name}.{step}").items()}


EVERY_OBSERVATION = Dict(
    scalar=Box(-1, 1, ()),
    table=Box(-5, 5, (2, 3), np.float64),
    counts=Box(0, 9, (2,), np.int64),
    pair=Tuple([Discrete(3, start=-1), MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-2, 5]])]),
    flags=MultiBinary(3),
)
EVERY_ACTION = Dict(
    free=Box(np.array([-np.inf, 0, 0], np.float32), np.array([np.inf, 100, np.inf], np.float32)),
    fine=Box(-0.1, 0.1, (2, 2), np.float64),
    whole=Box(-3, 7, (2,), np.int32),
    scalar=Box(-1, 1, ()),
    pair=Tuple([Discrete(3, start=-1), MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-2, 5]])]),
    flags=MultiBinary(2),
)
EVERY_IMAGE = Dict(
    grey=pixels(9, 7),
    first=pixels(3, 8, 11),
    last=pixels(48, 50, 3),
    stacked=pixels(2, 8, 8, 3),
    stacked_first=pixels(2, 3, 8, 8),
    floats=Box(0, 1, (5, 5, 2)),
)
CASES = {
    "tanh": (VECTOR, TORQUES, {}),
    "relu, unnormalised": (VECTOR, Discrete(3, start=-1), {"activation": "relu", "normalise_observations": False}),
    "elu, squashed": (VECTOR, Box(0, 5, (3,)), {"activation": "elu", "squashed": True, "samples": True}),
    "a varying spread": (VECTOR, TORQUES, {"squashed": True, "varying": True, "samples": True}),
    "silu, masked": (Discrete(5, start=2), Discrete(6), {"activation": "silu", "masked": True, "samples": True}),
    "no hidden layer, memory": (VECTOR, MultiDiscrete([3, 3]), {"hidden": (), "memory": 4}),
    "every space": (EVERY_OBSERVATION, EVERY_ACTION, {}),
    "every space and option": (EVERY_OBSERVATION, EVERY_ACTION, {"masked": True, "samples": True, "memory": 4}),
    "every image": (EVERY_IMAGE, TORQUES, {}),
}
