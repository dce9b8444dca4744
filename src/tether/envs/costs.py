"""Computes the costs of each step from the user's definitions.

Wherever it appears, `xp` is the array module to compute with: `numpy`, or `jax.numpy` inside compiled code.
"""

import contextlib
import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tether.envs.cost_parameters import read_parameters
from tether.envs.nan_reads import NanReads
from tether.envs.tracking_costs import EPISODE_NAMES, OVERSHOOT_GAIN, TIME_AFTER_END, TRACKED_NAMES, Responses, Tracking
from tether.errors import TetherError, did_you_mean
from tether.expressions.expression import POSITIONAL_INPUTS, Expression
from tether.expressions.margins import margin_of
from tether.spaces import Actions, nest

# A cost is tried on an episode's final state with this many actions, evenly spaced from the lowest to the highest.
_NUM_TRIED_ACTIONS = 17
# Stands for an uncounted cost at an episode's end that could be of any size.
UNKNOWN_COST = 1e30
# A value that meets a bound exactly may exceed it by this fraction after rounding to float32.
ROUNDING = float(np.finfo(np.float32).eps)
# What an expression reads as the settling time of a response that has not settled.
NEVER_SETTLED = 1e9
# This follows the name of a cost that does not come from the info.
AS_TRACKED = ", as track defines it"
_SCALAR_TYPES = (float, np.float32, bool, np.bool_)


class Step(NamedTuple):
    """Everything that a cost may read. A simulator may leave None in a field that no cost asks for."""

    obs: Any
    action: Any
    info: Mapping
    next_obs: Any
    previous_action: Any
    reward: Any
    terminated: Any
    truncated: Any
    env: Any


class WrapperAttributes:
    """An environment as a cost sees it: each attribute comes from the outermost wrapper that has it."""

    def __init__(self, find: Callable[[str], Any]) -> None:
        self._find = find

    def __getattr__(self, name: str) -> Any:
        return self._find(name)

    @staticmethod
    def of(env: Any) -> Any:
        return WrapperAttributes(env.get_wrapper_attr) if hasattr(env, "get_wrapper_attr") else env


class Cost(NamedTuple):
    """The definition of one limit's cost.

    Training works with a cost that is summed over an episode, and `summand` gives each step's term of that sum. Under a
    limit on the sum, the term is the user's value itself. Under a limit on the peak or on the final value, the term is
    how far the value is beyond the bound, on the steps that the limit covers.

    Attributes:
        name: The limit's name.
        function: Computes the value. Without one, the value is `info[name]`, or 0 on a step whose info lacks that key.
        positional: How many of the first fields of a `Step` the function takes by position.
        named: The fields of a `Step` that the function takes by keyword.
        sign: 1 if a higher value is worse, and -1 if a lower value is worse.
        only_positive: Whether a negative value counts as 0 in the sum.
        of: What the limit is on: "sum", "peak" or "final".
        bound: The limit's bound.
        per_step: Whether the limit is on the mean per step.
        tracked_keys: Those of its keys that `track` defines, because the info lacks them.
        tracking: How the measurements and the set-points are read, if it has such keys.
    """

    name: str
    function: Callable[..., Any] | None = None
    positional: int = 0
    named: tuple[str, ...] = ()
    sign: int = 1
    only_positive: bool = False
    of: str = "sum"
    bound: float = 0.0
    per_step: bool = False
    tracked_keys: tuple[str, ...] = ()
    tracking: Tracking | None = None

    @staticmethod
    def defined_by(name: str, definition: Callable[..., Any] | str | None, refused: tuple[str, ...] = ()) -> "Cost":
        """Build a cost from a function, an expression, or None for `info[name]`.

        `refused` names the functions, such as `max`, that an expression may not apply to a single number.
        """
        if definition is None:
            return Cost(name)
        if isinstance(definition, str):
            expression = Expression(definition, refused)
            return Cost(name, function=expression, positional=len(POSITIONAL_INPUTS), named=expression.named_inputs)
        parameters = read_parameters(name, definition)
        return Cost(name, function=definition, positional=parameters.positional, named=parameters.named)

    @property
    def keys(self) -> tuple[str, ...]:
        """The keys of the info that the cost is known to read. Those that a Python function reads are not known."""
        if self.function is None:
            return (self.name,)
        if isinstance(self.function, Expression):
            return self.function.keys
        return ()

    @property
    def fields(self) -> set[str]:
        """The fields of a `Step` that the cost reads. A Python function is taken to read all that it is given."""
        if isinstance(self.function, Expression):
            return {"info", *self.function.inputs}
        return {*POSITIONAL_INPUTS[: self.positional], *self.named}

    def margin(self) -> Expression | None:
        """If the cost is a condition such as `level > 2.2`, the expression for how far that is from holding."""
        if not isinstance(self.function, Expression):
            return None
        # The margin is nested a little deeper than the condition, which may have been at the limit already.
        with contextlib.suppress(TetherError):
            return margin_of(self.function)
        return None

    def with_tracked_keys(self, step: Step, tracked_costs: Mapping[str, Any]) -> Step:
        """The step with the keys that `track` defines for this cost added to its info."""
        added = {key: tracked_costs[key] for key in self.tracked_keys}
        for key in added:
            if key in step.info:
                raise TetherError(
                    f"the info has {key!r} on this step, but had none in a trial episode, so the cost that track "
                    "defines was taken for it. Give it on every step, or give it another name."
                )
        if "overshoot" in added and self.function is None and self.of == "sum" and not self.per_step:
            # An episode's overshoot is its largest, so the steps add up to that.
            added["overshoot"] = tracked_costs[OVERSHOOT_GAIN]
        if added.get("settling_time") == np.inf:
            # A cost must be finite. This is longer than the episode, and beyond the bound.
            too_late = max(tracked_costs[TIME_AFTER_END], 2 * self.bound)
            added["settling_time"] = NEVER_SETTLED if self.function else too_late
        return step._replace(info=ChainMap(added, step.info))  # type: ignore[arg-type]

    @property
    def misses_last_state(self) -> bool:
        """Whether the cost reads `obs`, which is never an episode's last state, since no action is chosen there."""
        return "obs" in self.fields

    @property
    def missed_ending_advice(self) -> str:
        sentences = []
        if self.misses_last_state:
            sentences.append(
                "`obs` is the state before a step, so it is never the last. Tether tries the cost on the last state "
                "too, and there it was higher, or failed. Write the cost with next_obs."
            )
        if self.keys:
            keys = " or ".join(self.keys)
            sentences.append(f"Where a last step lacks {keys}, the cost is not known. Give it there.")
        return " ".join(sentences)

    def value(self, step: Step, xp: Any = np, missing_as_zero: bool | None = None) -> Any:
        """The cost as the user defined it. With `missing_as_zero`, an expression reads a missing info key as 0."""
        # A step that has no value must not affect the peak, so it gets the best possible value.
        value_if_absent = -self.sign * np.inf if self.of == "peak" else 0.0
        if self.function is None:
            return self._as_number(step.info.get(self.name, value_if_absent), xp)
        if isinstance(self.function, Expression):
            named = {name: getattr(step, name) for name in self.named}
            value = self.function(
                step.obs,
                step.action,
                step.info,
                xp=xp,
                missing_as_zero=missing_as_zero,
                absent=value_if_absent,
                **named,
            )
            return self._as_number(value, xp)
        return self._call_watching_for_nan(self.function, step, xp)

    def _call_watching_for_nan(self, function: Callable[..., Any], step: Step, xp: Any) -> Any:
        """Call the user's function. If it read a NaN, the result is an error or NaN, whatever the function returned."""
        reads = NanReads(self.name, xp)
        step = step._replace(info=reads.watch(step.info, "info"), env=reads.watch_attributes(step.env, "env"))
        named = {name: getattr(step, name) for name in self.named}
        value = self._as_number(function(*step[: self.positional], **named), xp)
        is_unknown = reads.found
        # Only a terminal observation needs this check, because any other that is not finite stops the run.
        if "next_obs" in self.named and (xp is not np or step.terminated):
            is_unknown |= xp.logical_not(_is_finite(step.next_obs, xp))
        if is_unknown is False:
            return value
        return xp.where(is_unknown, np.nan, value)[()]

    def _as_number(self, value: Any, xp: Any) -> Any:
        return to_float(value, f"the cost {self.name!r}") if xp is np else xp.asarray(value, float).reshape(())

    def summand(self, value: Any, step: Step, xp: Any = np) -> Any:
        if self.of == "sum":
            return xp.maximum(value, 0) if self.only_positive else value
        excess = self.sign * (value - self.bound)
        excess = xp.where(excess <= ROUNDING * abs(self.bound), 0.0, excess)
        if self.of == "peak":
            return excess
        return excess * xp.logical_or(step.terminated, step.truncated)

    def at(self, step: Step, xp: Any = np, missing_as_zero: bool | None = None) -> Any:
        """What the step adds to its episode's sum."""
        return self.summand(self.value(step, xp, missing_as_zero), step, xp)

    def uncounted(self, last_step: Step, counted: Any, actions: Sequence[Any], xp: Any = np) -> Any:
        """How much worse the end of an episode may be than was counted, or `UNKNOWN_COST` if it could be anything.

        Args:
            last_step: The step that ended the episode.
            counted: What that step added to the episode's sum.
            actions: The actions to try in the final state.
        """
        amounts: list[Any] = [0.0]
        if self.misses_last_state:
            amounts.append(self._worsening_in_final_state(last_step, counted, actions, xp))
            amounts.append(xp.where(_is_finite(last_step.next_obs, xp), 0.0, UNKNOWN_COST))
        if any(key not in last_step.info for key in self.keys):
            if self.of == "final":
                amounts.append(UNKNOWN_COST)
            elif self.function is not None:
                # An expression can treat a missing key in two ways, and the worse of them counts.
                for missing_as_zero in (False, True):
                    amounts.append(self._worsening(self.at(last_step, xp, missing_as_zero), counted))
        worst = functools.reduce(xp.maximum, amounts)
        # A NaN fails this comparison, and so becomes `UNKNOWN_COST` too.
        return xp.where(worst < UNKNOWN_COST, worst, UNKNOWN_COST)

    def _worsening(self, summand: Any, counted: Any) -> Any:
        # For a peak or a final value, `summand` has applied the sign already.
        sign = self.sign if self.of == "sum" else 1
        return sign * (summand - counted)

    def _worsening_in_final_state(self, last_step: Step, counted: Any, actions: Sequence[Any], xp: Any) -> Any:
        """The minimum of (the cost of one more step from the final state) - `counted`, signed so that more is worse.

        It is taken over the actions, and over whether the state then stays put or keeps moving at the same rate.
        """
        final_state = last_step.next_obs
        next_states = [final_state]
        if "next_obs" in self.named and hasattr(last_step.obs, "shape"):
            next_states.append(2 * final_state - last_step.obs)
        smallest: Any = np.inf
        for action, next_state in itertools.product((last_step.action, *actions), next_states):
            extra_step = last_step._replace(obs=final_state, action=action, next_obs=next_state)
            smallest = xp.fmin(smallest, self._worsening(self.at(extra_step, xp), counted))
            if isinstance(smallest, float) and smallest <= 0:
                break
        # The function may remember its last arguments, so its last call is with the real ones.
        self.at(last_step, xp)
        return smallest

    def __str__(self) -> str:
        if self.function is None:
            return f"{self.name}{AS_TRACKED}" if self.tracked_keys else f'info["{self.name}"]'
        if isinstance(self.function, Expression):
            return self.function.text
        return f"your function {getattr(self.function, '__name__', type(self.function).__name__)}"


def _is_finite(observation: Any, xp: Any) -> Any:
    if isinstance(observation, Mapping | tuple):
        parts = observation.values() if isinstance(observation, Mapping) else observation
        return xp.asarray([_is_finite(part, xp) for part in parts], bool).all()
    return observation is None or xp.isfinite(xp.asarray(observation, float)).all()


def tried_actions(actions: Actions) -> list[Any]:
    """Evenly spaced actions from the lowest to the highest, in the form that the environment takes."""
    fractions = np.linspace(0, 1, _NUM_TRIED_ACTIONS, dtype=np.float32)[:, None]
    continuous = np.repeat(2 * fractions - 1, actions.continuous, 1)
    discrete = np.round(fractions * (np.array(actions.choices) - 1))
    parts = actions.for_environment(np.hstack([continuous, discrete]).astype(np.float32))
    return [nest(actions.leaves, [part[row] for part in parts]) for row in range(_NUM_TRIED_ACTIONS)]


class CostReader:
    """Computes all the costs of a step, and writes them to the step buffer.

    Attributes:
        needs: The fields of a `Step` that some cost reads.
        unseen: The keys that a cost reads and that no info has had yet. Each is either rare or mistyped.
        keys: The keys that the info has had while some were still unseen.
    """

    def __init__(self, costs: Sequence[Cost]) -> None:
        self.costs = tuple(costs)
        self.needs = {field for cost in costs for field in cost.fields}
        self.unseen = [key for cost in costs for key in cost.keys if key not in cost.tracked_keys]
        self.keys: set[str] = set()
        self._margins = [cost.margin() for cost in costs]
        self._tracking = next((cost.tracking for cost in costs if cost.tracking), None)
        self._responses: dict[int, Responses] = {}  # of the episode in each environment
        self._needs_whole_episode = any(key in EPISODE_NAMES for cost in costs for key in cost.tracked_keys)
        if self._tracking:
            self.needs |= {"obs", "action", "next_obs", "previous_action"}

    def read(self, step_buffer: Any, env_index: Any, step: Step) -> None:
        """Write one environment's costs. At the end of an evaluated episode, also write what they may have missed."""
        if self.unseen:
            self.notice(step.info)
        is_first = step_buffer.episode_step[env_index] == 1
        is_evaluating = step_buffer.is_evaluating[0]
        steps = self._step_of_each_cost(env_index, step, is_first)
        # Column 0 is the reward, and the costs follow.
        for column, (cost, margin, own_step) in enumerate(zip(self.costs, self._margins, steps, strict=True), 1):
            value = cost.value(own_step)
            step_buffer.values[env_index, column] = value
            step_buffer.rewards_and_costs[env_index, column] = cost.summand(value, own_step)
            if margin and is_evaluating:
                nearest = -np.inf if is_first else step_buffer.margins[env_index, column]
                as_peak = cost._replace(function=margin, of="peak", sign=1)
                step_buffer.step_margins[env_index, column] = as_peak.value(own_step)
                step_buffer.margins[env_index, column] = max(nearest, step_buffer.step_margins[env_index, column])
        if (step.terminated or step.truncated) and is_evaluating:
            self._write_uncounted(step_buffer, env_index, steps)

    def _step_of_each_cost(self, env_index: int, step: Step, is_first: bool) -> list[Step]:
        if not self._tracking:
            return [step] * len(self.costs)
        if is_first:
            self._responses[env_index] = Responses(self._tracking, step.obs, self._needs_whole_episode)
        tracked_costs = self._responses[env_index].costs_after(step)
        return [cost.with_tracked_keys(step, tracked_costs) for cost in self.costs]

    def _write_uncounted(self, step_buffer: Any, env_index: Any, last_steps: list[Step]) -> None:
        actions = tried_actions(step_buffer.spaces.actions) if "obs" in self.needs else []
        counted = step_buffer.rewards_and_costs[env_index]
        step_buffer.uncounted[env_index] = 0
        for column, (cost, last_step) in enumerate(zip(self.costs, last_steps, strict=True), 1):
            try:
                step_buffer.uncounted[env_index, column] = cost.uncounted(last_step, counted[column], actions)
            except Exception:
                # The user never asked for these extra calls, so a failure makes the cost unknown, and the run goes on.
                step_buffer.uncounted[env_index, column] = UNKNOWN_COST

    def notice(self, info: Mapping) -> None:
        self.keys.update(map(str, info))
        self.unseen = [key for key in self.unseen if key not in self.keys]

    def require_all_seen(self, env_name: str) -> None:
        """Refuse the first cost that reads a key which has not appeared in any info."""
        if not self.unseen:
            return
        key = self.unseen[0]
        seen = sorted(self.keys)
        cost = next(cost for cost in self.costs if key in cost.keys)
        if isinstance(cost.function, Expression):
            cost.function.refuse_key(key, seen)
        gave = f"gave only: {', '.join(seen)}" if seen else "gave an empty info"
        example = seen[0] if seen else "obs[0]"
        if key in TRACKED_NAMES:
            gave += ". Tether defines it if you say which measurement follows which set-point, with track or --track"
        raise TetherError(
            f'limit "{key}" needs info["{key}"], but {env_name}\'s step {gave}.{did_you_mean(key, seen)}\n'
            f'Name one of those, or define the cost, as in --cost "{key}={example}>1". '
            "If the cost is rare, give it as 0 on the other steps."
        )


def to_float(value: Any, what: str) -> float:
    """Convert a scalar, or an array of one element, to a float. `what` names the value in the error."""
    if isinstance(value, _SCALAR_TYPES):
        return value if isinstance(value, float) else float(value)
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise TetherError(f"{what} should be one number, but is {value!r:.60}.")
    return float(array.item())
