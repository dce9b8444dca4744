"""Gives one interface to a controller that the user wrote, whether it is a function, an object or a class."""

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
from tether.evaluation.external.carried_state import CarriedStateDetector, snapshots_of
from tether.evaluation.external.parameters import KeywordRefused, UserFunction
from tether.evaluation.external.shared_state import could_share_state
from tether.evaluation.external.vec_normalize import is_normalisation_unknown, normalisers_for
from tether.spaces import MAX_FLOAT32, Leaf, Spaces, nest

# The values that a controller can ask for by naming a parameter, when it acts and when it is reset.
_OFFERED_TO_ACT = ("info", "mask", "deterministic", "state", "episode_start", "previous_action")
_OFFERED_TO_RESET = ("observation", "info", "seed", "previous_action")
# The keywords that are given to a `predict` that takes `**kwargs`. They follow Stable-Baselines3.
_PREDICT_KEYWORDS = ("info", "action_masks", "deterministic", "state", "episode_start")


class Inputs(NamedTuple):
    """What a controller may read at one step."""

    observation: Any
    info: Mapping
    legal: np.ndarray | None  # the action mask, if the environment has one
    seed: int  # for the controller's own randomness in this episode
    previous_action: tuple[np.ndarray, ...] | None = None  # each leaf of what the plant last got, in its units

    def copied(self) -> "Inputs":
        """A deep copy that is safe to keep. Both the environment and the controller may overwrite the original."""
        return Inputs(
            observation=plain_copy(self.observation),
            info=plain_copy(dict(self.info)),
            legal=plain_copy(self.legal),
            seed=self.seed,
            previous_action=self.previous_action,
        )


class ExternalController:
    """A controller that Tether did not train.

    It may have state of any kind, even in a closure or a global, so it plays one episode at a time. Its `reset` is
    called before each episode. If it has no `reset` and was given as a factory, it is made afresh instead. A factory
    is a class, or a function with no parameters.

    Attributes:
        name: The name of the function or the class.
        title: What messages call the controller.
        samples: Whether it samples its actions by default.
        takes_info: Whether it reads the environment's `info`.
        spare: An unused copy, if copies of it may play several episodes at once. See `side_by_side.py`.
        differed_from_copy: Whether it acted differently from a copy, in the same episode.
    """

    samples = False
    takes_info = False
    spare: "ExternalController | None" = None
    differed_from_copy = False

    def __init__(self, given: Any, name: str | None = None) -> None:
        self.name = name or _name_of(given)
        self.title = self.name if self.name == "the controller" else f"the controller {self.name}"
        self._factory = given if _is_factory(given) else None
        self._bind(self._call_user_code("as it was made", given) if self._factory else given)
        self._detector = CarriedStateDetector()
        self._normalisers: tuple[Any, ...] = ()
        self._normalisation_warning: str | None = None
        self._has_returned_state = False

    def _bind(self, controller: Any) -> None:
        """Find the functions with which the controller acts and is reset."""
        method_name = next((name for name in ("act", "predict") if callable(getattr(controller, name, None))), None)
        if not (method_name or callable(controller)):
            raise TetherError(
                "a controller is a policy, a function from an observation to an action, an object with act or predict, "
                f"or an ONNX file, not {controller!r:.60}."
            )
        self._controller = controller

        unwrapped = controller
        while isinstance(unwrapped, functools.partial) and not hasattr(unwrapped, "reset"):
            unwrapped = unwrapped.func
        # A bound method is reset through its object.
        self._owner = unwrapped.__self__ if inspect.ismethod(unwrapped) else unwrapped
        self._is_predict = (method_name or getattr(unwrapped, "__name__", None)) == "predict"

        self._act = UserFunction(
            getattr(controller, method_name) if method_name else controller,
            self.title,
            _OFFERED_TO_ACT,
            observation_first=True,
            keywords=_PREDICT_KEYWORDS if self._is_predict else ("info",),
        )
        self._reset = None
        reset = getattr(self._owner, "reset", None)
        if callable(reset):
            self._reset = UserFunction(reset, f"the reset of {self.title}", _OFFERED_TO_RESET, observation_first=False)
        self.takes_info = any(function.receives("info") for function in self._functions)

    @property
    def can_restart(self) -> bool:
        """Whether `restart` has a way to clear its state."""
        return bool(self._reset or self._factory)

    @property
    def _functions(self) -> list[UserFunction]:
        return [self._act, self._reset] if self._reset else [self._act]

    def check(self, environment: Environment, sample: bool) -> None:
        """Prepare for an environment, before any episode is played.

        Raises:
            TetherError: The controller cannot sample as was asked, or it needs a normaliser that is missing.
        """
        if sample and not self._act.receives("deterministic"):
            raise TetherError(f"{self.title} acts in its own way, and cannot be told to sample. Leave sample out.")
        self._normalisers = normalisers_for(self._owner, self.title, environment)
        if not self._normalisers and is_normalisation_unknown(self._owner):
            self._normalisation_warning = (
                f"{self.title} was loaded with env=, which drops the sign of whether it was trained behind "
                "VecNormalize, and it is shown raw observations. Load it without env=, or with its VecNormalize."
            )
            warnings.warn(self._normalisation_warning, stacklevel=1)

    def snapshots(self) -> Mapping:
        """The values that the controller holds now, in a form that can be compared later."""
        return snapshots_of(self._controller)

    def could_share_state_with_copies(self) -> bool:
        return could_share_state([self._controller, self._factory])

    def watch_closely(self) -> None:
        """Look more thoroughly for carried state, because a verdict or a comparison will rest on the episodes."""
        self._detector.thorough = True

    @property
    def carried_state_problem(self) -> str | None:
        """The reason why the controller's episodes are not independent, if it was seen to carry state."""
        if self.differed_from_copy:
            return (
                f"{self.title} acted differently from a copy of it in the same episode, so it has state that its reset "
                "does not clear, or that it shares. Clear that state, or evaluate it with envs=1, which uses no copies."
            )
        if not self._detector.carried_name:
            return None
        return (
            f"{self.title} carries state from one episode into the next, in {self._detector.carried_name}. "
            "Give it a method reset that clears all its state, or give a class or a function that makes it."
        )

    @property
    def handicap(self) -> str | None:
        """The reason why the controller may have done worse here than it does in the user's own loop."""
        if self._normalisation_warning:
            return self._normalisation_warning
        defaults = [
            f"{parameter.name}={parameter.default!r:.20}"
            for function in self._functions
            for parameter in function.placeholders
        ]
        if self._act.has_parameter_for("state") and not self._has_returned_state:
            defaults.append("state=None")
        if not defaults:
            return None
        return (
            f"{self.title} was run with {', '.join(defaults)}, as Tether has no such value to give. If it needs one, "
            "read it from info. If not, bind the parameter with functools.partial, or leave it out."
        )

    def act(
        self, spaces: Spaces, inputs: Inputs, rng: np.random.Generator | None, episode_step: int
    ) -> list[np.ndarray]:
        """Return the controller's action, as one array for each leaf (array) of the nested action space.

        Args:
            spaces: The environment's spaces.
            inputs: What the environment last returned.
            rng: If this is given, the controller is told to sample. It draws from its own generator.
            episode_step: The step's number in its episode. At step 1, the controller is reset first.

        Raises:
            RunFailed: The controller raised an error, or gave an action outside the space.
        """
        sample = rng is not None
        if episode_step == 1:
            self._begin_episode(spaces, inputs)
        parts = self.checked_action(spaces, inputs, episode_step, sample=sample)
        if self._detector.wants_step and not sample:
            self._detector.add_step(inputs.copied(), _flatten(parts))
        return parts

    def replay(self, spaces: Spaces, steps: Sequence[Inputs]) -> list[list[np.ndarray]]:
        """Return the controller's deterministic actions in an episode that begins with these steps."""
        self.restart(spaces, steps[0])
        return [
            self.checked_action(spaces, inputs, episode_step, sample=False)
            for episode_step, inputs in enumerate(steps, 1)
        ]

    def _begin_episode(self, spaces: Spaces, first_inputs: Inputs) -> None:
        """Reset the controller, and warn the first time that it is seen to carry state."""

        def replay(steps: Sequence[Inputs]) -> list[np.ndarray]:
            return [_flatten(parts) for parts in self.replay(spaces, steps)]

        self.restart(spaces, first_inputs)
        has_warned = self.carried_state_problem is not None
        was_replayed = self._detector.begin_episode(self._controller, replay)
        if was_replayed:
            self.restart(spaces, first_inputs)
        if self.carried_state_problem and not has_warned:
            warnings.warn(self.carried_state_problem, stacklevel=1)

    def restart(self, spaces: Spaces, first_inputs: Inputs) -> None:
        """Clear the controller's state, by its `reset` or else by making it afresh."""
        self._recurrent_state = None
        if self._reset:
            values = self._offered_values(spaces, first_inputs) | {"seed": first_inputs.seed}
            self._call_user_code("in reset", self._reset, values)
        elif self._factory and not self._act.has_parameter_for("state"):
            self._bind(self._call_user_code("as it was made", self._factory))

    def _offered_values(self, spaces: Spaces, inputs: Inputs) -> dict[str, Any]:
        """Copy the inputs, in the form in which the controller is given them."""
        parts = [_observation_part(leaf, inputs.observation) for leaf in spaces.measured]
        values = {"observation": normalise(nest(spaces.measured, parts), self._normalisers)}
        previous = inputs.previous_action
        values["previous_action"] = previous and nest(spaces.actions.leaves, [np.copy(part)[()] for part in previous])
        if self.takes_info:
            values["info"] = plain_copy(dict(inputs.info))
        if inputs.legal is not None:
            values["mask"] = inputs.legal.copy()
        return values

    def checked_action(self, spaces: Spaces, inputs: Inputs, episode_step: int, *, sample: bool) -> list[np.ndarray]:
        when = f"at step {episode_step} of an episode"
        is_first_step = episode_step == 1
        action = self._call_user_code(when, self._raw_action, spaces, inputs, is_first_step, sample)
        try:
            parts = [_action_part(leaf, action) for leaf in spaces.actions.leaves]
            if inputs.legal is not None and not spaces.actions.allowed(parts, inputs.legal):
                raise TetherError(f"it is {action!r:.60}, which the mask forbids. A parameter named mask is given it.")
        except TetherError as error:
            raise RunFailed(f"{self.title} gave an action outside the space {when}: {error}") from None
        return parts

    def _raw_action(self, spaces: Spaces, inputs: Inputs, is_first_step: bool, sample: bool) -> Any:
        """Call the controller. If it returns a recurrent state beside its action, keep that for the next step."""
        values = self._offered_values(spaces, inputs)
        values["episode_start"] = np.array([is_first_step])
        values["deterministic"] = not sample
        values["state"] = self._recurrent_state
        try:
            result = self._act(values)
        except KeywordRefused:
            # The call is made again without that keyword. The failed call may have changed the controller's state.
            if is_first_step and self._reset:
                self.restart(spaces, inputs)
            return self._raw_action(spaces, inputs, is_first_step, sample)
        if not self._is_action_and_state(spaces, result):
            return result
        action, self._recurrent_state = result
        self._has_returned_state = True
        return action

    def _is_action_and_state(self, spaces: Spaces, result: Any) -> bool:
        """Tell a pair of an action and a state from an action that has two parts.

        Stable-Baselines3's `predict` returns a state beside the action, and scikit-learn's returns the action alone.
        """
        if not (isinstance(result, tuple) and len(result) == 2):
            return False
        first, second = result
        takes_state = self._act.has_parameter_for("state")
        if second is None or (self._is_predict and takes_state):
            return True
        is_tuple_space = spaces.actions.leaves[0].nesting.startswith("t")  # "t" marks a Tuple, and "d" a Dict
        if is_tuple_space:
            return False
        is_two_numbers = spaces.actions.size == 2 and np.isscalar(first)
        return (self._is_predict or takes_state) and not is_two_numbers

    def _call_user_code(self, when: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function, and report any error as the controller's."""
        try:
            return function(*arguments)
        except (Exception, SystemExit) as error:
            raise user_code_error(f"{self.title} failed {when}", error) from error


def _is_factory(given: Any) -> bool:
    """Whether this makes a controller: it is a class, or a function that takes no observation."""
    if inspect.isfunction(given):
        return not inspect.signature(given).parameters
    if isinstance(given, functools.partial):
        return inspect.isclass(given.func)
    return inspect.isclass(given)


def _name_of(given: Any) -> str:
    while isinstance(given, functools.partial):
        given = given.func
    name = getattr(given, "__name__", type(given).__name__)
    return name.replace("<lambda>", "the controller")


def _flatten(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.hstack([np.ravel(part) for part in parts]).astype(float)


def _observation_part(leaf: Leaf, observation: Any) -> Any:
    """A copy of one leaf, in its space's type. Floats keep the precision that the environment gave them."""
    part = leaf.pick(observation)
    is_float = part.dtype.kind == "f" and leaf.dtype.startswith("float")
    dtype = part.dtype if is_float else leaf.dtype
    # Indexing with () turns an array that has no axes into a scalar.
    return part.astype(dtype)[()]


def _action_part(leaf: Leaf, action: Any) -> np.ndarray:
    """One leaf of an action, in its space's type.

    Raises:
        TetherError: That leaf is outside the space.
    """
    part = leaf.pick(action, "action")
    low, high = leaf.bounds
    # This runs at every step, so an action that is plainly inside its bounds takes a shorter way.
    if leaf.dtype.startswith("float") and ((low <= part) & (part <= high) & (abs(part) < MAX_FLOAT32)).all():
        return part.astype(leaf.dtype)
    outside = leaf.outside(part)
    if outside.any():
        index = tuple(np.argwhere(outside)[0].tolist())
        subscript = str(list(index)) if index else ""
        message = f"{leaf.name('action')}{subscript} is {part[index]:.9g}, "
        message += f"not from {low[index]:.9g} to {high[index]:.9g}."
        if leaf.kind == "box" and np.isfinite(part[index]):
            message += " Clip it in the controller, as the actuator would."
        raise TetherError(message)
    if not leaf.dtype.startswith("float"):
        part = np.round(part)
    return np.clip(part, low, high).astype(leaf.dtype)
