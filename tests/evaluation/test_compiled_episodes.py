"""Episodes that are compiled whole give what the same episodes give step by step."""

import jax.numpy as jnp
import numpy as np
import pytest
from bench import quick, shaken
from scipy import stats

import tether

TANK = tether.Plant(
    lambda v: {"level": (v.pump - v.k * jnp.sqrt(jnp.maximum(v.level, 0)) - v.draw) / 4},
    dt=1,
    duration=25,
    states={"level": (0.5, 1.5)},
    inputs={"pump": (0, 2)},
    parameters={"k": (0.6, 1.2)},
    signals={"target": tether.Steps(0.5, 2, every=(5, 12)), "draw": tether.Steps(0, 0.3, every=7, ramp=2)},
    outputs={"energy": "0.5 * pump ** 2"},
    observe=["level", "target"],
    noise={"level": 0.02},
    delay={"pump": (1, 2.5), "level": 1},
    rate_limit={"pump": 0.6},
    terminate="level < 0.3",
    reward="-abs(level - target) - 10 * terminated",
)
LIMITS = [
    tether.Limit("energy", at_most=12),
    tether.Limit("high", chance=0.5, cost="level > 1.4 and not pump < 0.2"),
    tether.Limit("level", at_least=0.8, of="final", chance=0.5),
    tether.Limit("moves", at_most=0.1, per="step", cost="abs(action[0] - previous_action[0])"),
    tether.Limit("overshoot", at_most=0.3, of="peak", chance=0.5),
    tether.Limit("travel", at_most=5),
]


class StepByStep:
    """Tether does not know this to be a policy, so it cannot compile it."""

    def __init__(self, policy):
        self._policy = policy

    def reset(self):
        self._policy.reset()

    def act(self, observation):
        return self._policy.act(observation)


@pytest.mark.parametrize("shape", [{"history": 2}, {"memory": 3, "history": 0}])
def test_every_return_and_cost_is_that_of_the_same_episode_step_by_step(shape):
    policy = quick(TANK, network=tether.Network(hidden=(8,), **shape)).policy
    controller = policy.controller
    controller = type(controller)(shaken(controller.actor), controller.normaliser, False, controller.input_stages)
    policy = tether.Policy(controller, policy.spaces, policy.network)
    arguments = {"limits": LIMITS, "track": {"level": "target"}, "episodes": 24, "seed": 3}
    compiled = tether.evaluate(policy, TANK, **arguments)
    stepped = tether.evaluate(StepByStep(policy), TANK, **arguments)

    assert len(set(stepped.lengths)) > 1
    np.testing.assert_array_equal(compiled.lengths, stepped.lengths)
    np.testing.assert_allclose(compiled.returns, stepped.returns, rtol=1e-4)
    for name, costs in stepped.costs.items():
        np.testing.assert_allclose(compiled.costs[name], costs, rtol=1e-4, atol=1e-5, err_msg=name)
        assert compiled.verdicts[name].status == stepped.verdicts[name].status


def lottery():
    """Whatever the action, `ticket` is uniform."""
    keywords = {"states": {"x": 0}, "inputs": {"u": (-1, 1)}, "parameters": {"ticket": (0, 1)}, "observe": ["x"]}
    return tether.Plant(lambda v: {"x": v.u - v.x}, dt=1, duration=2, reward="-x ** 2", **keywords)


def test_never_is_shown_to_one_in_ten_thousand_and_the_verdict_says_so():
    plant = lottery()
    policy = quick(plant).policy
    limits = [
        tether.Limit("none", at_most=0, cost="ticket > 1"),
        tether.Limit("rare", at_most=0, cost="ticket > 0.999"),
    ]
    verdicts = tether.evaluate(policy, plant, limits=limits).verdicts

    assert verdicts["none"].status == "met"
    assert (1 - 1e-4) ** verdicts["none"].episodes < 0.05
    assert "under 0.01%" in verdicts["none"].message
    # 299 episodes would have missed this three times in four.
    assert verdicts["rare"].status == "violated"
    breaches = round(verdicts["rare"].share_over * verdicts["rare"].episodes)
    assert stats.binomtest(breaches, verdicts["rare"].episodes, 0.001).pvalue > 1e-3


def test_an_episode_that_cannot_be_integrated_is_an_error_and_not_a_clean_episode():
    keywords = {"states": {"x": 1}, "inputs": {"u": (-1, 1)}, "parameters": {"ticket": (0, 1)}, "observe": ["x"]}
    plant = tether.Plant(
        lambda v: {"x": jnp.where(v.ticket > 0.999, jnp.nan, v.u - v.x)}, dt=1, duration=2, reward="-x", **keywords
    )
    policy = quick(lottery()).policy
    with pytest.raises(tether.TetherError, match="x"):
        tether.evaluate(policy, plant, limits=[tether.Limit("high", at_most=0, cost="x > 5")])
