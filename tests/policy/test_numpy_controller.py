"""The NumPy program that is lowered from a controller computes what JAX does."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bench import shaken
from gymnasium import spaces
from traced_functions import FUNCTIONS

import tether
from tether.envs.gymnasium_spaces import describe
from tether.policy.acting import Acting
from tether.policy.controller import Controller
from tether.policy.explorers import EpsilonExplorer, Explorer
from tether.policy.jaxprs import Unsupported
from tether.policy.lowering import lower
from tether.policy.numpy_controller import BlockwiseController
from tether.policy.program import NumpyFunction
from tether.rollout.record import take
from tether.spaces import Observation

BOX = spaces.Box(-1, 1, (5,))
MIXED = spaces.Dict(
    grid=spaces.Box(-1, 1, (2, 3)), mode=spaces.MultiDiscrete([3, 4], start=[-1, 2]), gear=spaces.Discrete(3)
)
BOTH = spaces.Tuple((spaces.MultiDiscrete([2, 5]), spaces.Box(-1, 1, (2,))))
CASES = {
    "vector": (BOX, BOX, tether.Network(), {}),
    "bare": (BOX, spaces.Discrete(4), tether.Network(hidden=(), normalise_observations=False), {}),
    "varying": (BOX, BOX, tether.Network(activation="relu"), {"squashed": True, "state_dependent_std": True}),
    "mixed": (MIXED, BOTH, tether.Network(activation="elu", memory=6), {}),
    "hidden key": (MIXED, BOTH, tether.Network(activation="silu", critic_only=("grid",)), {}),
}


def made(case, rows):
    observation, action, network, kind = CASES[case]
    rng, described = np.random.default_rng(0), describe(observation, action, has_mask=action is BOTH)

    def drawn(count, size):
        parts = [
            size * rng.standard_normal((count, *leaf.shape), np.float32)
            if leaf.kind == "box"
            else rng.integers(*(x.astype(int) for x in leaf.bounds), (count, *leaf.shape), np.int32, endpoint=True)
            for leaf in described.observation
        ]
        mask = (rng.random((count, 7)) < 0.5) | np.isin(np.arange(7), (1, 4)) if described.masked else None
        return Observation(tuple(parts), mask)

    controller = Controller.create(rng, described, network, **kind)
    # After only two rows, some choices have never varied, and many numbers will be clipped.
    controller = Controller(shaken(controller.actor), controller.normaliser.updated(drawn(2, 1)), controller.squashed)
    memory = rng.uniform(-1, 1, controller.actor.initial_memory(rows).shape).astype(np.float32)
    return jax.device_get(controller), drawn(rows, 2), memory, rng


@pytest.mark.parametrize("case", CASES)
def test_it_acts_as_the_network_that_learns_does(case):
    controller, seen, memory, rng = made(case, 64)
    for explorer in Explorer(controller), EpsilonExplorer(controller, np.float32(0.4)):
        noise = rng.standard_normal((64, explorer.noise_size), np.float32)

        @jax.jit
        def in_jax(explorer, noise):
            sampled = explorer.decide(seen, memory, explorer.variates(noise))
            distribution, _ = controller.actor.step(controller.normaliser(seen), memory)
            return explorer.decide(seen, memory, None), sampled, explorer.log_prob(distribution, sampled.action)

        acting = Acting(explorer)
        assert acting.program(seen, memory, None)
        sampled = acting(seen, memory, acting.variates(noise))
        in_numpy = acting(seen, memory, None), sampled, acting.log_prob(sampled.distribution, sampled.action)
        for found, expected in zip(*map(jax.tree.leaves, (in_numpy, in_jax(explorer, noise))), strict=True):
            assert (found.dtype, found.shape) == (np.float32, expected.shape)
            # The log probability divides rounding errors by a standard deviation, which may be as small as 1e-4.
            tolerance = 1e-2 if found.ndim == 1 else 2e-4
            np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("case", CASES)
def test_an_action_has_the_same_bits_however_the_environments_are_shared_out(case):
    for edges in (0, 1, 2), (0, 3, 4, 7), (0, 8, 16), (0, 1, 16, 21, 37):
        num_envs = edges[-1]
        controller, seen, memory, rng = made(case, num_envs)
        acting = Acting(Explorer(controller))
        noise = rng.standard_normal((num_envs, controller.actor.actions.noise_size), np.float32)
        inputs = seen, memory, acting.variates(noise)
        program = acting.program(*inputs)
        whole = BlockwiseController(program, range(num_envs), num_envs)(*inputs)
        np.testing.assert_allclose(whole.action, acting(*inputs).action, rtol=1e-4, atol=1e-4)
        for start, stop in itertools.pairwise(edges):
            own = BlockwiseController(program, range(start, stop), num_envs)(*take(inputs, slice(start, stop)))
            for found, expected in zip(own, whole, strict=True):
                np.testing.assert_array_equal(found, expected[start:stop])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_lowered_function_agrees_with_jax(name):
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((6, 6), np.float32)
    rows = rng.standard_normal((5, 6), np.float32)
    expected = jax.jit(jax.vmap(FUNCTIONS[name], (None, 0)))(weights, rows)
    program = lower(FUNCTIONS[name], weights, rows[0]).with_weights([weights])
    (found,) = NumpyFunction(program, (5,))(rows)
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found, expected.reshape(5, -1), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        jnp.sort,
        lambda x: x[x.argmax()],
        lambda x: x.astype(int) // 2,
        lambda x: x.astype(jnp.float16),
        lambda x: jnp.bitwise_or.reduce(x.astype(int)),
    ],
)
def test_what_a_program_cannot_compute_is_refused(function):
    with pytest.raises(Unsupported):
        lower(lambda _, x: function(x), (), np.zeros(6, np.float32))


@pytest.mark.parametrize("epsilon", [0, 0.4, 0.6, 0.99])
def test_deterministic_noise_gives_the_likeliest_action_whatever_the_epsilon(epsilon):
    controller, seen, memory, _ = made("mixed", 8)
    explorer = EpsilonExplorer(controller, np.float32(epsilon))
    acting = Acting(explorer)
    variates = acting.variates(np.tile(explorer.deterministic_noise(), (8, 1)))
    np.testing.assert_array_equal(acting(seen, memory, variates).action, acting(seen, memory, None).action)
