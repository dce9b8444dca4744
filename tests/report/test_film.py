"""A film shows one whole episode, and an environment that cannot be filmed is refused with the reason."""

import ctypes.util
import os
import subprocess
import sys

import equinox as eqx
import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest

from tether.envs.catalogue import adapt
from tether.errors import TetherError
from tether.policy.controller import Controller
from tether.policy.networks.network import Network
from tether.policy.policy import Policy
from tether.report.film import film
from tether.runs.evaluate import EvaluationOptions
from tether.storage import policy_file


class Lamp(gym.Env):
    """Its image gets brighter by 40 at each of five steps. At each step, one of its three actions is illegal."""

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Discrete(3)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None, log=None):
        self.render_mode = render_mode
        self.log = [] if log is None else log  # the action and a random draw at each step

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.np_random.uniform(-1, 1, 2).astype(np.float32), {}

    def action_masks(self):
        return np.arange(3) != self.time % 3

    def step(self, action):
        assert self.action_masks()[action]
        self.time += 1
        self.log.append((int(action), self.np_random.random()))
        return np.ones(2, np.float32), 1.0, self.time == 5, False, {}

    def render(self):
        return np.full((21, 33, 3), 40 * self.time, np.uint8) if self.render_mode else None


def policy_for(env, **network_settings):
    spaces = adapt(env).spaces
    network = Network(hidden=(4,), **network_settings)
    return Policy(Controller.create(np.random.default_rng(0), spaces, network), spaces, network)


@pytest.fixture(scope="module")
def policy():
    return policy_for(Lamp, memory=3)


@pytest.fixture(autouse=True)
def no_screen(monkeypatch):
    hidden = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM")
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name not in hidden})


def frames_of(path):
    with imageio.get_reader(path) as reader:
        return [frame[..., :3] for frame in reader.iter_data()]


@pytest.mark.parametrize("name", ["film.mp4", "film.GIF"])
def test_a_film_runs_from_the_first_state_to_the_last(policy, tmp_path, name):
    assert film(policy, Lamp, {}, EvaluationOptions(), tmp_path / name) == 6
    brightness = [np.median(frame) for frame in frames_of(tmp_path / name)]
    np.testing.assert_allclose(brightness, [0, 40, 80, 120, 160, 200], atol=4)
    assert os.listdir(tmp_path) == [name]


def test_a_fast_gif_drops_frames_and_keeps_its_speed(policy, tmp_path):
    fast = type("Fast", (Lamp,), {"metadata": {"render_fps": 100}})
    assert film(policy, fast, {}, EvaluationOptions(), tmp_path / "film.gif") == 3
    assert [np.median(frame) for frame in frames_of(tmp_path / "film.gif")] == [0, 80, 160]


def test_the_seed_and_sampling_choose_the_episode(tmp_path):
    # This policy prefers the highest legal action, but only slightly.
    untrained = policy_for(Lamp)
    zero_weights = np.zeros_like(untrained.controller.actor.head.weight)
    controller = eqx.tree_at(
        lambda controller: (controller.actor.head.weight, controller.actor.head.bias),
        untrained.controller,
        (zero_weights, np.float32([0, 0.1, 0.2])),
    )
    policy = Policy(controller, untrained.spaces, untrained.network)

    def actions_and_draws(**options):
        log = []
        film(policy, Lamp, {"log": log}, EvaluationOptions(**options), tmp_path / "film.mp4")
        # One more step follows the episode, so that the simulator is not left just after a reset.
        episode = log[-6:-1]
        return [action for action, _ in episode], [draw for _, draw in episode]

    sampled_actions, draws = actions_and_draws(seed=2, sample=True)
    assert actions_and_draws(seed=2, sample=True) == (sampled_actions, draws)
    assert actions_and_draws(seed=2, sample=False) == ([2, 2, 1, 2, 2], draws)
    assert sampled_actions != [2, 2, 1, 2, 2]
    _, draws_of_other_seed = actions_and_draws(seed=3, sample=True)
    assert set(draws).isdisjoint(draws_of_other_seed)


def test_classic_control_is_filmed_with_no_screen_up_to_its_time_limit(tmp_path):
    policy = policy_for("Pendulum-v1")
    path = tmp_path / "film.mp4"
    assert film(policy, "Pendulum-v1", {"max_episode_steps": 4}, EvaluationOptions(), path) == 5
    assert film(policy, "Pendulum-v1", {}, EvaluationOptions(max_episode_steps=2), path) == 3
    assert frames_of(path)[0].std() > 5


@pytest.mark.skipif(not any(map(ctypes.util.find_library, ("EGL", "OSMesa"))), reason="needs libegl1 or libosmesa6")
@pytest.mark.slow
def test_mujoco_is_filmed_with_no_screen(tmp_path):
    # This needs a new process, because MuJoCo chooses its OpenGL library only once.
    policy_file.save(policy_for("InvertedPendulum-v5"), tmp_path / "policy.safetensors")
    command = "eval policy.safetensors --env InvertedPendulum-v5 --episodes 1 --max-episode-steps 2 --video film.gif"
    subprocess.run([sys.executable, "-m", "tether", *command.split()], cwd=tmp_path, env=os.environ, check=True)
    frames = frames_of(tmp_path / "film.gif")
    assert frames[0].shape == (480, 480, 3) and frames[0].std() > 5


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have OpenGL")
@pytest.mark.parametrize("backend", ["", "osmesa"])
def test_without_opengl_the_package_to_install_is_named(tmp_path, monkeypatch, backend):
    policy = policy_for("InvertedPendulum-v5")
    monkeypatch.setenv("MUJOCO_GL", backend)
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: None)
    with pytest.raises(TetherError, match="apt-get install libegl1"):
        film(policy, "InvertedPendulum-v5", {}, EvaluationOptions(), tmp_path / "film.mp4")


def lamp_with(**changes):
    return type("Lamp", (Lamp,), changes)


@pytest.mark.parametrize(
    ("env", "name", "message"),
    [
        (Lamp, "film.avi", ".mp4 or .gif"),
        (Lamp, "missing/film.mp4", "cannot write"),
        (lambda: Lamp(), "film.mp4", "cannot be filmed.*render_mode"),
        (lamp_with(metadata={"render_modes": ["ansi"]}), "film.mp4", "cannot be filmed"),
        (lamp_with(render=gym.Env.render), "film.mp4", "cannot be filmed"),
        (lamp_with(render=lambda self: None), "film.mp4", "gave None"),
        (lambda: gym.vector.SyncVectorEnv([Lamp]), "film.mp4", "a single, plain Gymnasium"),
        (lamp_with(render=lambda self: np.zeros((8 + self.time, 8, 3), np.uint8)), "film.mp4", "one size"),
    ],
)
def test_what_cannot_be_filmed_is_refused_with_the_reason_and_leaves_no_file(policy, tmp_path, env, name, message):
    with pytest.raises(TetherError, match=message):
        film(policy, env, {}, EvaluationOptions(), tmp_path / name)
    assert not os.listdir(tmp_path)
