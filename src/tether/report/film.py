"""Films one episode of a policy or a controller."""

import contextlib
import ctypes.util
import math
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tether.envs import working_folder
from tether.envs.catalogue import adapt
from tether.envs.environment import Environment
from tether.envs.seeds import Stream
from tether.errors import RunFailed, TetherError, in_user_code, install_hint, user_code_error
from tether.evaluation.episode_runner import EpisodeCutoff, EpisodeRunner
from tether.evaluation.external.controller import ExternalController
from tether.policy.policy import Policy
from tether.report import video_file
from tether.runs.controllers import as_contender
from tether.runs.evaluate import EvaluationOptions
from tether.runs.guarding import install_guard_of
from tether.storage import outputs
from tether.storage.files import require_writable

# For an environment whose metadata has no `render_fps`.
_DEFAULT_FPS = 30
# The values of MUJOCO_GL that need no screen, in order of preference, and the library that each needs.
_GL_LIBRARIES = {"egl": "EGL", "osmesa": "OSMesa"}
_GL_ADVICE = (
    "With no screen, MuJoCo needs EGL or OSMesa. On Debian or Ubuntu: apt-get install libegl1 libgl1-mesa-dri, "
    "or apt-get install libosmesa6 and set MUJOCO_GL=osmesa."
)
_RENDER_ADVICE = 'The environment must accept render_mode="rgb_array", and then return an RGB image from render().'


def film(
    controller: Policy | ExternalController,
    env: Any,
    env_args: Mapping[str, Any],
    options: EvaluationOptions,
    path: Path,
) -> int:
    """Film the episode that an evaluation of a single episode would run, and return the number of frames."""
    path = path.expanduser()
    video_format = video_file.format_of(path)
    require_writable(path)
    target = outputs.destination(path, outputs.FileKind("a film", end=video_format.ending))
    _configure_rendering()
    with working_folder.restoring(), contextlib.ExitStack() as stack:
        # This is always Gymnasium's own environment, because EnvPool's cannot render.
        environment = adapt(env, env_args, max_episode_steps=options.max_episode_steps)
        stack.callback(environment.close)
        # A contender is the controller in the form that evaluation runs, with whether it samples its actions.
        contender = as_contender(controller, environment, options.sample)
        if _is_mujoco(environment.made) and not _has_opengl():
            raise TetherError(f"MuJoCo has no OpenGL library to draw {environment.name} with. {_GL_ADVICE}")

        rendering_env = _rendering_env(environment)
        height, width, _ = _render_frame(rendering_env, environment.name).shape
        steps_per_second = getattr(rendering_env, "metadata", {}).get("render_fps") or _DEFAULT_FPS
        steps_per_frame = max(1, math.ceil(steps_per_second / video_format.max_fps))
        fps = steps_per_second / steps_per_frame
        write_frame = stack.enter_context(video_file.frame_writer(target, video_format, (width, height), fps))
        recorder = _FrameRecorder(rendering_env, environment.name, write_frame, steps_per_frame)

        # The recorder is adapted as an environment in its turn, so that the ordinary evaluation code steps it.
        filmed = stack.enter_context(contextlib.closing(adapt(recorder, max_episode_steps=environment.step_limit)))
        install_guard_of(controller, filmed)
        batch = stack.enter_context(contextlib.closing(filmed.open(1)))
        recorder.film_next_episode()
        runner = EpisodeRunner(batch, None if filmed.step_limit else EpisodeCutoff())
        runner.play(contender.controller, 1, sample=contender.sample, seed=options.seed or 0, stream=Stream.EVALUATION)
    return recorder.frame_count


def _is_headless() -> bool:
    return sys.platform == "linux" and not os.environ.get("DISPLAY") and not os.environ.get("WAYLAND_DISPLAY")


def _configure_rendering() -> None:
    """Let SDL and MuJoCo render without a screen. They read these variables when they are first imported."""
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if not _is_headless():
        return
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    installed = [backend for backend, library in _GL_LIBRARIES.items() if ctypes.util.find_library(library)]
    if installed and not os.environ.get("MUJOCO_GL"):
        os.environ["MUJOCO_GL"] = installed[0]


def _has_opengl() -> bool:
    """Whether MuJoCo can render. A value of MUJOCO_GL that Tether does not know is trusted."""
    if not _is_headless():
        return True
    backend = os.environ.get("MUJOCO_GL", "")
    if backend in _GL_LIBRARIES:
        return bool(ctypes.util.find_library(_GL_LIBRARIES[backend]))
    return bool(backend)


def _is_mujoco(env: Any) -> bool:
    return hasattr(getattr(env, "unwrapped", env), "mujoco_renderer")


def _rendering_env(environment: Environment) -> Any:
    """A Gymnasium environment that has been reset, and whose `render` should return images."""
    # `separate` means that each parallel environment is an object of its own, and `made` is the first such object.
    if not environment.separate:
        raise TetherError(f"a film shows a single, plain Gymnasium environment, which {environment.name} is not.")
    existing: Any = environment.made
    if getattr(existing, "render_mode", None) == "rgb_array":
        return existing
    render_modes = getattr(existing, "metadata", {}).get("render_modes")
    if not hasattr(existing, "render") or (render_modes and "rgb_array" not in render_modes):
        raise TetherError(f"{environment.name} cannot be filmed. {_RENDER_ADVICE}")
    try:
        remade = environment.renew("rgb_array")
    except RunFailed:
        raise
    except TetherError as error:
        raise TetherError(f"{environment.name} cannot be filmed: {error} {_RENDER_ADVICE}") from error
    with in_user_code(f"{environment.name} failed in reset"):
        remade.reset(seed=0)
    return remade


def _render_frame(env: Any, name: str) -> np.ndarray:
    """The environment's current image, as `[height, width, 3]`."""
    try:
        frame = np.asarray(env.render())
    except NotImplementedError:
        raise TetherError(f"{name} cannot be filmed. {_RENDER_ADVICE}") from None
    except Exception as error:
        if _is_mujoco(env):
            raise TetherError(f"MuJoCo cannot draw {name} ({error}). {_GL_ADVICE}") from error
        if isinstance(error.__cause__, ImportError):
            raise TetherError(f"{name} cannot draw: {error.__cause__}. {install_hint('video')}") from error
        raise user_code_error(f"{name} failed in render", error) from error
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] not in (3, 4) or not frame.size:
        result = f"{frame.dtype} of shape {frame.shape}" if frame.ndim else f"{frame.item()!r:.40}"
        raise TetherError(f"{name} cannot be filmed: render() gave {result}. Return uint8 of shape (height, width, 3).")
    return np.ascontiguousarray(frame[..., :3])


class _FrameRecorder:
    """Wraps an environment, and films one episode: its first state, and then one state in every `steps_per_frame`."""

    def __init__(self, env: Any, name: str, write_frame: Callable[[np.ndarray], None], steps_per_frame: int) -> None:
        self.frame_count = 0
        self._env = env
        self._name = name
        self._write_frame = write_frame
        self._steps_per_frame = steps_per_frame
        self._filmed_steps = 0
        self._starts_at_next_reset = False
        self._is_filming = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def film_next_episode(self) -> None:
        """Film from the next reset until the one after. Tether takes other steps only to check the environment."""
        self._starts_at_next_reset = True

    def reset(self, **options: Any) -> Any:
        self._is_filming = self._starts_at_next_reset
        self._starts_at_next_reset = False
        return self._env.reset(**options)

    def step(self, action: Any) -> Any:
        if not self._is_filming:
            return self._env.step(action)
        if self._filmed_steps == 0:
            self._record_frame()
        result = self._env.step(action)
        self._filmed_steps += 1
        if self._filmed_steps % self._steps_per_frame == 0:
            self._record_frame()
        return result

    def _record_frame(self) -> None:
        self._write_frame(_render_frame(self._env, self._name))
        self.frame_count += 1
