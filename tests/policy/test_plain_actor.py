import itertools

import jax
import numpy as np
import pytest
from bench import shaken
from gymnasium import spaces

import tether
from tether.envs.gymnasium_spaces import describe
from tether.plain_actor import InBlocks
from tether.policy.controller import Controller, EpsilonExplorer, Explorer
from tether.spaces import Observation

BOX = spaces.Box(-1, 1, (5,))
MIXED = spaces.Dict(
    grid=spaces.Box(-1, 1, (2, 3)), mode=spaces.MultiDiscrete([3, 4], start=[-1, 2]), gear=spaces.Discrete(3)
)
BOTH = spaces.Tuple((spaces.MultiDiscrete([2, 5]), spaces.Box(-1, 1, (2,))))
CASES = {
    "vector": (BOX, BOX, tether.Network(), {}),
    "bare": (BOX, spaces.Discrete(4), tether.Network(hidden=(), normalise_observations=False), {}),
    "varying": (BOX, BOX, tether.Network(activation="relu"), {"squashed": True, "varying": True}),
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
    for explorer in Explorer(controller), *(EpsilonExplorer(controller, np.float32(x)) for x in (0, 0.4, 1)):
        plain, noise = explorer.plain(), rng.standard_normal((64, explorer.noise_size), np.float32)
        for given, dice in (None, None), (noise, plain.dice(noise)):
            for found, expected in zip(plain.act(seen, memory, dice), explorer.act(seen, memory, given), strict=True):
                assert found.dtype == np.float32
                np.testing.assert_allclose(found, expected, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("edges", [(0, 1, 2), (0, 3, 4, 7), (0, 8, 16), (0, 1, 16, 21, 37)], ids=str)
def test_a_copys_action_has_the_same_bits_however_the_copies_are_shared_out(case, edges):
    controller, seen, memory, rng = made(case, num_envs := edges[-1])
    plain = Explorer(controller).plain()
    given = seen, memory, plain.dice(rng.standard_normal((num_envs, controller.actor.actions.noise_size), np.float32))
    whole = InBlocks(plain, range(num_envs), num_envs)(*given)
    np.testing.assert_allclose(whole[0], plain.act(*given)[0], rtol=1e-4, atol=1e-4)
    for start, stop in itertools.pairwise(edges):
        own = InBlocks(plain, range(start, stop), num_envs)(*jax.tree.map(lambda x, a=start, b=stop: x[a:b], given))
        for found, expected in zip(own, whole, strict=True):
            np.testing.assert_array_equal(found, expected[start:stop])
