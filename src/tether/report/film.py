"""Films one episode of a policy or a controller."""

import contextlib
import ctypes.util
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tether.envs import working_folder
from tether.envs.catalogue import adapt
from tether.envs.environment import Environment
from tether.envs.seeds import Stream
from tether.errors import RunFailed, TetherError, import_extra, in_user_code, install_hint, user_code_error
from tether.evaluation.episodes import EpisodeCutoff, EpisodeRunner
from tether.evaluation.external.controller import ExternalController
from tether.policy.policy import Policy
from tether.runs.controllers import as_contender
from tether.runs.evaluate import EvaluationOptions
from tether.storage import outputs
from tether.storage.files import atomic_write, require_writable


class _Format(NamedTuple):
    container: str
    codec: str
    pixels: str
    filters: str
    fastest: float  # frames a second
    ending: bytes  # the last bytes of the file, by which Tether knows its own


_MARK = b"A film of one episode, written by Tether."
# Players skip a box of the type `free`. It starts with its own length.
_MP4_ENDING = (8 + len(_MARK)).to_bytes(4) + b"free" + _MARK
# A comment extension, and then the byte that ends every GIF.
_GIF_TRAILER = b";"
_GIF_ENDING = b"\x21\xfe" + bytes([len(_MARK)]) + _MARK + b"\0" + _GIF_TRAILER
_FORMATS = {
    # H.264 needs even sides.
    ".mp4": _Format("mp4", "libx264", "yuv420p", "pad=ceil(iw/2)*2:ceil(ih/2)*2", math.inf, _MP4_ENDING),
    # A palette for each frame, as one for the whole film would hold every frame. Browsers slow down a faster GIF.
    ".gif": _Format(
        "gif", "gif", "pal8", "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1", 50, _GIF_ENDING
    ),
}
_USUAL_RATE = 30
_GL_LIBRARIES = {"egl": "EGL", "osmesa": "OSMesa"}
_GL_CURE = (
    "With no screen it needs EGL or OSMesa. On Debian or Ubuntu: apt-get install libegl1 libgl1-mesa-dri, "
    "or apt-get install libosmesa6 and set MUJOCO_GL=osmesa."
)
_RENDER_CURE = 'It needs to take render_mode="rgb_array", and then to return an RGB image from render().'


def film(
    controller: Policy | ExternalController,
    env: Any,
    env_args: Mapping[str, Any],
    options: EvaluationOptions,
    path: Path,
) -> int:
    """Writes the episode that an evaluation of one episode would play, and gives the number of frames."""
    path = path.expanduser()
    if path.suffix.lower() not in _FORMATS:
        raise TetherError(f"cannot tell what kind of film {path} is. End its name in {' or '.join(_FORMATS)}.")
    require_writable(path)
    form = _FORMATS[path.suffix.lower()]
    target = outputs.destination(path, outputs.FileKind("a film", end=form.ending))
    can_draw = _prepare_drawing()
    with working_folder.kept(), contextlib.ExitStack() as stack:
        # Always Gymnasium's own environment, as EnvPool's cannot draw.
        environment = adapt(env, env_args, max_episode_steps=options.max_episode_steps)
        stack.callback(environment.close)
        entrant = as_contender(controller, environment, options.sample)
        if _is_mujoco(environment.made) and not can_draw:
            raise TetherError(f"MuJoCo has no OpenGL library to draw {environment.name} with. {_GL_CURE}")
        subject = _drawing_copy(environment)
        height, width, _ = _frame(subject, environment.name).shape
        rate = getattr(subject, "metadata", {}).get("render_fps") or _USUAL_RATE
        stride = max(1, math.ceil(rate / form.fastest))
        write = stack.enter_context(_encoder(target, form, (width, height), rate / stride))
        camera = _Camera(subject, environment.name, write, stride)
        filmed = stack.enter_context(contextlib.closing(adapt(camera, max_episode_steps=environment.cap)))
        batch = stack.enter_context(contextlib.closing(filmed.open(1)))
        camera.film_next_episode()
        runner = EpisodeRunner(batch, None if filmed.cap else EpisodeCutoff())
        runner.play(entrant.controller, 1, sample=entrant.sample, seed=options.seed or 0, stream=Stream.EVALUATION)
    return camera.frames


def _prepare_drawing() -> bool:
    """Says whether MuJoCo has a way to draw. It and SDL read these variables when they are first imported."""
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
        return True
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    found = [backend for backend, library in _GL_LIBRARIES.items() if ctypes.util.find_library(library)]
    if found and not os.environ.get("MUJOCO_GL"):
        os.environ["MUJOCO_GL"] = found[0]
    chosen = os.environ.get("MUJOCO_GL")
    return chosen in found if chosen in _GL_LIBRARIES else bool(chosen)


def _is_mujoco(env: Any) -> bool:
    return hasattr(getattr(env, "unwrapped", env), "mujoco_renderer")


def _drawing_copy(environment: Environment) -> Any:
    """A copy that has been reset, and whose `render` should give images."""
    made: Any = environment.made
    if not environment.separate:
        raise TetherError(f"a film shows one copy of a plain Gymnasium environment, which {environment.name} is not.")
    if getattr(made, "render_mode", None) == "rgb_array":
        return made
    modes = getattr(made, "metadata", {}).get("render_modes")
    if not hasattr(made, "render") or (modes and "rgb_array" not in modes):
        raise TetherError(f"{environment.name} cannot be filmed. {_RENDER_CURE}")
    try:
        copy = environment.renew("rgb_array")
    except RunFailed:
        raise
    except TetherError as error:
        raise TetherError(f"{environment.name} cannot be filmed: {error} {_RENDER_CURE}") from error
    with in_user_code(f"{environment.name} failed in reset"):
        copy.reset(seed=0)
    return copy


def _frame(env: Any, name: str) -> np.ndarray:
    try:
        frame = np.asarray(env.render())
    except NotImplementedError:
        raise TetherError(f"{name} cannot be filmed. {_RENDER_CURE}") from None
    except Exception as error:
        if _is_mujoco(env):
            raise TetherError(f"MuJoCo cannot draw {name} ({error}). {_GL_CURE}") from error
        if isinstance(error.__cause__, ImportError):
            raise TetherError(f"{name} cannot draw: {error.__cause__}. {install_hint('video')}") from error
        raise user_code_error(f"{name} failed in render", error) from error
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] not in (3, 4) or not frame.size:
        gave = f"{frame.dtype} of shape {frame.shape}" if frame.ndim else f"{frame.item()!r:.40}"
        raise TetherError(f"{name} cannot be filmed: render() gave {gave}. Return uint8 of shape (height, width, 3).")
    return np.ascontiguousarray(frame[..., :3])


@contextlib.contextmanager
def _encoder(path: Path, form: _Format, size: tuple[int, int], rate: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Pipes frames to imageio's ffmpeg. imageio's own GIF writer would keep them all until the end."""
    ffmpeg = import_extra("imageio_ffmpeg", "video")
    # To shield ffmpeg from Ctrl-C, imageio would run Python in a fork, which JAX's threads make unsafe.
    os.environ.setdefault("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")

    def write(frame: np.ndarray) -> None:
        if frame.shape[1::-1] != size:
            raise TetherError(f"render() went from {size} pixels to {frame.shape[1::-1]}. A film needs one size.")
        pipe.send(frame)

    with atomic_write(path) as scratch:
        pipe = ffmpeg.write_frames(
            str(scratch),
            size,
            fps=rate,
            codec=form.codec,
            pix_fmt_out=form.pixels,
            macro_block_size=1,
            ffmpeg_log_level="error",
            output_params=["-vf", form.filters, "-f", form.container],
        )
        with contextlib.closing(pipe):
            pipe.send(None)
            yield write
        with scratch.open("r+b") as file:
            file.seek(-len(_GIF_TRAILER) if form.container == "gif" else 0, os.SEEK_END)
            file.write(form.ending)


class _Camera:
    """Stands in for an environment, and films its first state and every `stride`-th after it."""

    def __init__(self, env: Any, name: str, write: Callable[[np.ndarray], None], stride: int) -> None:
        self._env, self._name, self._write, self._stride = env, name, write, stride
        self._steps = self.frames = 0
        self._ready = self._filming = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def film_next_episode(self) -> None:
        """Steps before it and after it only probe the environment."""
        self._ready = True

    def reset(self, **options: Any) -> Any:
        self._filming = self._ready
        self._ready = False
        return self._env.reset(**options)

    def step(self, action: Any) -> Any:
        if not self._filming:
            return self._env.step(action)
        if not self._steps:
            self._shoot()
        result = self._env.step(action)
        self._steps += 1
        if self._steps % self._stride == 0:
            self._shoot()
        return result

    def _shoot(self) -> None:
        self._write(_frame(self._env, self._name))
        self.frames += 1
