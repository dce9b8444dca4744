"""Someone else's controller, whatever its form, as one thing that is reset and then acts."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tether.envs.adapters.normalisers import normalise
from tether.envs.environment import Environment
from tether.envs.object_graph import plain_copy
from tether.errors import RunFailed, TetherError, user_code_error
from tether.evaluation.external.carried_state import CarriedState
from tether.evaluation.external.parameters import Call, KeywordRefused
from tether.evaluation.external.vec_normalize import normalisers_for, training_is_unknown
from tether.spaces import Leaf, Spaces, nest

FORMS = "a function from an observation to an action, an object with act or predict, or an ONNX file"
_FOR_ACTING = ("info", "mask", "deterministic", "state", "episode_start")
_FOR_RESET = ("observation", "info", "seed")
_PREDICT_KEYWORDS = ("info", "action_masks", "deterministic", "state", "episode_start")


class Inputs(NamedTuple):
    """What a controller may read at one step. `seed` is for its own randomness in that episode."""

    observation: Any
    info: Mapping
    legal: np.ndarray | None
    seed: int

    def copied(self) -> "Inputs":
        """The environment may write over its arrays, and so may the controller."""
        return Inputs(plain_copy(self.observation), plain_copy(dict(self.info)), plain_copy(self.legal), self.seed)


def _is_maker(given: Any) -> bool:
    """A class, or a function that takes no observation."""
    if inspect.isfunction(given):
        return not inspect.signature(given).parameters
    if isinstance(given, functools.partial):
        return inspect.isclass(given.func)
    return inspect.isclass(given)


class ExternalController:
    """It may have state of any kind, even in a closure or a global, so it plays one episode at a time.

    Its `reset` comes before each episode. What has none is made afresh instead, if a class or a function makes it.
    """

    samples = False
    takes_info = False

    def __init__(self, given: Any, name: str | None = None) -> None:
        self.name = name or _name_of(given)
        self.title = self.name if self.name == "the controller" else f"the controller {self.name}"
        self._maker = given if _is_maker(given) else None
        self._adopt(self._guarded("as it was made", given) if self._maker else given)
        self._carried = CarriedState()
        self._normalisers: tuple[Any, ...] = ()
        self._returned_state = False
        self._unknown_training: str | None = None

    def _adopt(self, given: Any) -> None:
        method = next((name for name in ("act", "predict") if callable(getattr(given, name, None))), None)
        if not (method or callable(given)):
            raise TetherError(f"a controller is a policy, {FORMS}, not {given!r:.60}.")
        function = getattr(given, method) if method else given
        inner = given
        while isinstance(inner, functools.partial) and not hasattr(inner, "reset"):
            inner = inner.func
        self._given = given
        # A bound method is reset through its object.
        self._owner = inner.__self__ if inspect.ismethod(inner) else inner
        self._predicts = (method or getattr(inner, "__name__", None)) == "predict"
        keywords = _PREDICT_KEYWORDS if self._predicts else ("info",)
        self._act = Call(function, self.title, _FOR_ACTING, observation_first=True, keywords=keywords)
        self._reset = None
        if callable(reset := getattr(self._owner, "reset", None)):
            title = f"the reset of {self.title}"
            self._reset = Call(reset, title, _FOR_RESET, observation_first=False)
        self.takes_info = any(call.takes("info") for call in self._calls)

    @property
    def _calls(self) -> list[Call]:
        return [call for call in (self._act, self._reset) if call]

    def check(self, environment: Environment, sample: bool) -> None:
        """Refuses what it can be seen not to fit, before anything is played."""
        if sample and not self._act.takes("deterministic"):
            raise TetherError(f"{self.title} acts in its own way, and cannot be told to sample. Leave sample out.")
        self._normalisers = normalisers_for(self._owner, self.title, environment)
        if not self._normalisers and training_is_unknown(self._owner):
            self._unknown_training = (
                f"{self.title} was loaded with env=, which drops the sign of whether it was trained behind "
                "VecNormalize, and it is shown raw observations. Load it without env=, or with its VecNormalize."
            )
            warnings.warn(self._unknown_training, stacklevel=1)

    def watch_closely(self) -> None:
        """For episodes on which a verdict or a comparison will rest."""
        self._carried.thorough = True

    @property
    def dependence(self) -> str | None:
        """Why its episodes so far are not separate draws, if that has shown."""
        if not self._carried.found:
            return None
        return (
            f"{self.title} carries state from one episode into the next, in {self._carried.found}. "
            "Give it a method reset that clears all its state, or give a class or a function that makes it."
        )

    @property
    def handicap(self) -> str | None:
        """Why it may have done worse here than it does in its own loop."""
        if self._unknown_training:
            return self._unknown_training
        left = [f"{x.name}={x.default!r:.20}" for call in self._calls for x in call.placeholders]
        if self._act.names("state") and not self._returned_state:
            left.append("state=None")
        if not left:
            return None
        return (
            f"{self.title} was run with {', '.join(left)}, as Tether has no such value to give. If it needs one, read "
            "it from info. If not, bind the parameter with functools.partial, or leave it out."
        )

    def act(
        self, spaces: Spaces, inputs: Inputs, rng: np.random.Generator | None, episode_step: int
    ) -> list[np.ndarray]:
        """One array for each leaf of the action, inside the space.

        Args:
            spaces: The environment's.
            inputs: What the environment last returned.
            rng: With one, it samples.
            age: The step's number in its episode. At 1 it is reset first.
        """
        if episode_step == 1:
            self._begin_episode(spaces, inputs)
        parts = self._action(spaces, inputs, rng, episode_step)
        if self._carried.wants_step and not rng:
            self._carried.add_step(inputs.copied(), _flat(parts))
        return parts

    def replay(self, spaces: Spaces, steps: Sequence[Inputs]) -> list[list[np.ndarray]]:
        """What it does if an episode begins with these steps."""
        self._start(spaces, steps[0])
        return [self._action(spaces, inputs, None, episode_step) for episode_step, inputs in enumerate(steps, 1)]

    def _begin_episode(self, spaces: Spaces, first: Inputs) -> None:
        self._start(spaces, first)
        known = self._carried.found
        if self._carried.begin_episode(self._given, lambda steps: list(map(_flat, self.replay(spaces, steps)))):
            self._start(spaces, first)
        if self._carried.found and not known:
            warnings.warn(str(self.dependence), stacklevel=1)

    def _start(self, spaces: Spaces, first: Inputs) -> None:
        self._state = None
        if self._reset:
            self._guarded("in reset", self._reset, {**self._values(spaces, first), "seed": first.seed})
        elif self._maker and not self._act.names("state"):
            self._adopt(self._guarded("as it was made", self._maker))

    def _values(self, spaces: Spaces, inputs: Inputs) -> dict[str, Any]:
        parts = [_typed(leaf, inputs.observation) for leaf in spaces.observation]
        values = {"observation": normalise(nest(spaces.observation, parts), self._normalisers)}
        if self.takes_info:
            values["info"] = plain_copy(dict(inputs.info))
        if inputs.legal is not None:
            values["mask"] = inputs.legal.copy()
        return values

    def _choose(self, spaces: Spaces, inputs: Inputs, rng: np.random.Generator | None, first: bool) -> Any:
        values = self._values(spaces, inputs)
        values |= {"episode_start": np.array([first]), "deterministic": rng is None, "state": self._state}
        try:
            action = self._act(values)
        except KeywordRefused:
            if first and self._reset:
                self._start(spaces, inputs)
            return self._choose(spaces, inputs, rng, first)
        if isinstance(action, tuple) and len(action) == 2 and self._gives_state(spaces, action):
            action, self._state = action
            self._returned_state = True
        return action

    def _gives_state(self, spaces: Spaces, pair: tuple) -> bool:
        """Stable-Baselines3's `predict` gives a state beside the action, and scikit-learn's the action alone."""
        if pair[1] is None or (self._predicts and self._act.names("state")):
            return True
        first_leaf = spaces.actions.leaves[0]
        if first_leaf.nesting.startswith("t"):
            return False
        is_whole_action = spaces.actions.size == 2 and np.isscalar(pair[0])
        return (self._predicts or self._act.names("state")) and not is_whole_action

    def _action(
        self, spaces: Spaces, inputs: Inputs, rng: np.random.Generator | None, episode_step: int
    ) -> list[np.ndarray]:
        at = f"at step {episode_step} of an episode"
        action = self._guarded(at, self._choose, spaces, inputs, rng, episode_step == 1)
        try:
            parts = [_inside(leaf, action) for leaf in spaces.actions.leaves]
            if inputs.legal is not None and not spaces.actions.allowed(parts, inputs.legal):
                raise TetherError(f"it is {action!r:.60}, which the mask forbids. A parameter named mask is given it.")
        except TetherError as error:
            raise RunFailed(f"{self.title} gave an action outside the space {at}: {error}") from None
        return parts

    def _guarded(self, when: str, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except (Exception, SystemExit) as error:
            raise user_code_error(f"{self.title} failed {when}", error) from error


def _name_of(given: Any) -> str:
    while isinstance(given, functools.partial):
        given = given.func
    return getattr(given, "__name__", type(given).__name__).replace("<lambda>", "the controller")


def _flat(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.hstack([np.ravel(part) for part in parts]).astype(float)


def _typed(leaf: Leaf, observation: Any) -> Any:
    """A copy of one leaf in its space's type. Real numbers keep the precision that the environment gave them."""
    part = leaf.pick(observation)
    is_real = part.dtype.kind == "f" and leaf.dtype.startswith("float")
    return part.astype(part.dtype if is_real else leaf.dtype)[()]


def _inside(leaf: Leaf, action: Any) -> np.ndarray:
    part = leaf.pick(action, "action")
    outside = leaf.outside(part)
    if outside.any():
        entry = tuple(np.argwhere(outside)[0].tolist())
        can_be_clipped = leaf.kind == "box" and np.isfinite(part[entry])
        cure = " Clip it in the controller, as the actuator would." if can_be_clipped else ""
        raise TetherError(
            f"{leaf.name('action')}{list(entry) or ''} is {part[entry]:.9g}, "
            f"not from {leaf.bounds[0][entry]:.9g} to {leaf.bounds[1][entry]:.9g}.{cure}"
        )
    return np.clip(part if leaf.dtype.startswith("float") else np.round(part), *leaf.bounds).astype(leaf.dtype)
