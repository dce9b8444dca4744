"""`tune(controller=...)` finds the arguments that are best in closed form, inside the limits."""

import tomllib

import gymnasium as gym
import numpy as np
import pytest

import tether


class Target(gym.Env):
    """Pays most for an action of three times the observation. The peak of `size` is the ratio of the two."""

    observation_space = gym.spaces.Box(1, 2, (1,))
    action_space = gym.spaces.Box(0, 20, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = np.float32([self.np_random.uniform(1, 2)])
        return self.shown, {}

    def step(self, action):
        ratio = float(action[0] / self.shown[0])
        return self.shown, -float(self.shown[0]) * (ratio - 3) ** 2, True, False, {"size": ratio}


def proportional(observation, gain=1.0):
    return np.float32(gain * observation)


def tuned(**settings):
    return tether.tune(Target, controller=proportional, steps=2000, **{"vary": {"gain": (0.5, 8)}, **settings})


def test_the_best_gain_is_found_and_beats_the_default(tmp_path):
    study = tuned(out=tmp_path / "study")
    assert study.arguments["gain"] == pytest.approx(3, rel=0.03)
    assert study.best.evaluation.against.status == "better"
    assert study.best.policy(np.float32([2])) == pytest.approx(2 * study.arguments["gain"])
    assert tomllib.loads((tmp_path / "study/best.toml").read_text()) == study.arguments


def test_a_limit_that_binds_holds_the_gain_just_inside_it():
    study = tuned(limits=[tether.Limit("size", at_most=2, of="peak")])
    assert 1.7 < study.arguments["gain"] <= 2
    assert study.best.evaluation.verdicts["size"].status == "met"


def test_a_list_is_a_set_of_choices():
    assert tuned(vary={"gain": [0.5, 2.5, 7.0]}).arguments == {"gain": 2.5}


def test_defaults_that_nothing_beats_are_kept():
    study = tuned(vary={"gain": (6, 9)})
    assert study.arguments == {}
    assert study.findings[0].startswith("Training found nothing better")


@pytest.mark.parametrize(("vary", "message"), [({"gian": (1, 2)}, "gain"), ({"gain": (2, 1)}, "the lower first")])
def test_a_mistake_is_named(vary, message):
    with pytest.raises(tether.TetherError, match=message):
        tuned(vary=vary)
