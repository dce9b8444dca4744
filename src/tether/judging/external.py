"""Someone else's controller, whatever its form, as one thing that is reset and then acts."""

import contextlib
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from tether.errors import RunFailed, TetherError, users_fault
from tether.spaces import Leaf, Observation, Spaces, nest

_MASK_NAMES = ("mask", "action_mask", "action_masks")
FORMS = "a function from an observation to an action, an object with act or predict, or an ONNX file"


def _parameters(function: Any) -> dict[str, inspect.Parameter]:
    with contextlib.suppress(ValueError, TypeError):
        return dict(inspect.signature(function).parameters)
    return {}


def _offered(function: Any, **values: Any) -> dict[str, Any]:
    """Those that the function names, beyond its first parameter."""
    return {name: values[name] for name in list(_parameters(function))[1:] if name in values}


def _is_maker(given: Any) -> bool:
    """A class, or a function that takes no observation."""
    if inspect.isfunction(given):
        return not inspect.signature(given).parameters
    return inspect.isclass(given)


def _numbers_in(given: Any) -> bytes:
    """Of the floats that it holds itself, or in its closure."""
    cells = [cell.cell_contents for cell in getattr(given, "__closure__", None) or ()]
    held = [*getattr(given, "__dict__", {}).values(), *cells]
    arrays = (np.asarray(x) for x in held if isinstance(x, float | np.ndarray | np.floating))
    return b"." + b"".join(array.tobytes() for array in arrays if array.dtype.kind == "f")


class External:
    """It may have state of any kind, even in a closure or a global, so it plays one episode at a time.

    `reset` comes before each episode. What has none is made afresh instead, if a class or a function makes it.
    """

    samples = False

    def __init__(self, given: Any, name: str | None = None) -> None:
        self.name = name or getattr(given, "__name__", type(given).__name__).replace("<lambda>", "the controller")
        self.title = self.name if self.name == "the controller" else f"the controller {self.name}"
        self._maker = given if _is_maker(given) else None
        self._adopt(self._guarded("as it was made", given) if self._maker else given)
        self._kept: bytes | None = None
        if self._predicts and getattr(self._given, "get_vec_normalize_env", lambda: None)() is not None:
            warnings.warn(
                f"{self.name} was trained behind VecNormalize, and is given observations as the environment makes "
                "them. Unless that normalises them, give a function that calls normalize_obs and then predict.",
                stacklevel=1,
            )

    def _adopt(self, given: Any) -> None:
        method = next((name for name in ("act", "predict") if callable(getattr(given, name, None))), None)
        if not (method or callable(given)):
            raise TetherError(f"a controller is a policy, {FORMS}, not {given!r:.60}.")
        self._call = getattr(given, method) if method else given
        # A bound method is reset through its object.
        self._given = given.__self__ if inspect.ismethod(given) else given
        self._predicts = (method or getattr(given, "__name__", None)) == "predict"
        self._offers = _offered(self._call, **dict.fromkeys((*_MASK_NAMES, "state", "episode_start", "deterministic")))

    def check(self, spaces: Spaces, sample: bool) -> None:
        """Refuses what it can be seen not to fit, before anything is played."""
        if sample and not (self._predicts and "deterministic" in self._offers):
            raise TetherError(f"{self.title} acts in its own way, and cannot be told to sample. Leave sample out.")

    def reset(self) -> None:
        self._state, self._first = None, True
        if callable(reset := getattr(self._given, "reset", None)):
            self._guarded("in reset", reset)
        elif self._maker and not self._predicts:
            self._adopt(self._guarded("as it was made", self._maker))
        elif self._kept is None:
            self._kept = _numbers_in(self._given)
        elif self._kept and self._kept != _numbers_in(self._given):
            self._kept = b""
            warnings.warn(
                f"{self.title} carries numbers from one episode into the next. If those are its state, give it a "
                "method reset that clears them, or give its class.",
                stacklevel=1,
            )

    def choose(self, spaces: Spaces, seen: Observation, rng: np.random.Generator | None) -> Any:
        """With `rng` it samples."""
        pairs = zip(spaces.observation, seen.parts, strict=True)
        observation = nest(spaces.observation, [part.astype(leaf.dtype)[()] for leaf, part in pairs])
        legal = spaces.legal(seen)
        values = {} if legal is None else dict.fromkeys(_MASK_NAMES, legal.copy())
        if self._predicts:
            values |= {"state": self._state, "episode_start": np.array([self._first]), "deterministic": rng is None}
        action = self._call(observation, **{name: values[name] for name in self._offers if name in values})
        if self._predicts and isinstance(action, tuple) and len(action) == 2 and self._gives_state(spaces, action):
            action, self._state = action
        self._first = False
        return action

    def _gives_state(self, spaces: Spaces, pair: tuple) -> bool:
        """Stable-Baselines3's `predict` gives a state beside the action, and scikit-learn's the action alone."""
        return pair[1] is None or "state" in self._offers or not spaces.actions.leaves[0].nesting.startswith("t")

    def act(self, spaces: Spaces, seen: Observation, rng: np.random.Generator | None, age: int) -> list[np.ndarray]:
        """One array for each leaf of the action, inside the space. `age` is the step's number in its episode."""
        at = f"at step {age} of an episode"
        action = self._guarded(at, lambda: self.choose(spaces, seen, rng))
        try:
            parts = [_inside(leaf, action) for leaf in spaces.actions.leaves]
            if (legal := spaces.legal(seen)) is not None and not spaces.actions.allowed(parts, legal):
                raise TetherError(f"it is {action!r:.60}, which the mask forbids. A parameter named mask is given it.")
        except TetherError as error:
            raise RunFailed(f"{self.title} gave an action outside the space {at}: {error}") from None
        return parts

    def _guarded(self, when: str, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except (Exception, SystemExit) as error:
            raise users_fault(f"{self.title} failed {when}", error) from error


def _inside(leaf: Leaf, action: Any) -> np.ndarray:
    part = leaf.pick(action, "action")
    if (outside := leaf.outside(part)).any():
        entry = tuple(np.argwhere(outside)[0].tolist())
        cure = " Clip it in the controller, as the actuator would." * bool(np.isfinite(part[entry]))
        raise TetherError(
            f"{leaf.name('action')}{list(entry) or ''} is {part[entry]:.9g}, "
            f"not from {leaf.bounds[0][entry]:.9g} to {leaf.bounds[1][entry]:.9g}.{cure * (leaf.kind == 'box')}"
        )
    return np.clip(part if leaf.dtype.startswith("float") else np.round(part), *leaf.bounds).astype(leaf.dtype)
