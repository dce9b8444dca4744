"""A trained policy, as users hold it."""

import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tether.errors import TetherError
from tether.policy.acting import Acting
from tether.policy.controller import Controller, weights_digest
from tether.policy.explorers import Explorer
from tether.policy.gains import Gains
from tether.policy.input_range import InputRange
from tether.policy.networks import Network
from tether.spaces import LAST_ACTION, Leaf, Observation, Spaces, nest


class Policy:
    """A trained controller, which chooses actions for one environment.

    Get one from `run.policy` or from `tether.load`. Call `reset` at the start of each episode, and `act` at each step.

    Attributes:
        samples: Whether `act` samples its actions. Otherwise it takes the likeliest.
        verdicts: The `Verdict` on each limit, by the limit's name.
        gains: The gains of its linear law, or None if it has none.
        guard_acted: Whether the last action of `act` came from a guard's fallback.
    """

    def __init__(
        self,
        controller: Controller,
        spaces: Spaces,
        network: Network,
        samples: bool = False,
        evidence: Any = None,
        path: Path | None = None,
        input_range: InputRange | None = None,
        fallback: Any = None,
    ) -> None:
        """`evidence` is about these weights, acting as `samples` says. `path` is the run's folder or the file.

        `fallback` is a guard's fallback, if that is outside the file. Without one, such a guard holds the last action.
        """
        self.entries = network.entries(spaces)
        self.input_range = input_range or InputRange.around((), self.entries, ())
        self.fallback = fallback
        self.controller = jax.device_get(controller).with_input_range(self.input_range)
        self.spaces = spaces
        self.network = network
        self.samples = samples
        self.path = path
        self._acting = Acting(Explorer(self.controller))
        self._rng = np.random.default_rng()
        self._evidence = evidence
        self._evaluated_as = self._identity() if evidence else None
        self.reset()

    @property
    def verdicts(self) -> dict[str, Any]:
        """The `Verdict` on each limit, by name. It is empty unless these weights were evaluated, acting this way."""
        evidence = self.evidence
        return dict(evidence.verdicts) if evidence else {}

    @property
    def gains(self) -> Gains | None:
        """The gains of the policy's linear law, or None if it has none. Print them to see them as those of a PID."""
        law = self.controller.law
        return Gains.of(law, self.spaces.actions) if law else None

    @property
    def guard_acted(self) -> bool:
        """Whether the last action of `act` came from a guard's fallback."""
        return bool(self.network.guard and self.memory[0])

    @property
    def evidence(self) -> Any:
        """The policy's limits, and the results of its evaluation unless its weights or `samples` have changed since."""
        if self._evidence and self._evaluated_as != self._identity():
            return self._evidence.with_evaluation(None)
        return self._evidence

    def digest(self) -> str:
        """A short hash of the weights and of the normaliser's statistics."""
        return weights_digest(self.controller)

    def reset(self, seed: int | None = None) -> None:
        """Clear the memory. Call this at the start of each episode.

        Args:
            seed: Makes the sampled actions that follow repeatable.
        """
        self.memory = self.controller.initial_memory()
        self._was_outside = False
        if seed is not None:
            self._rng = np.random.default_rng(seed)

    def act(self, observation: Any, *, mask: Any = None, sample: bool | None = None) -> Any:
        """Choose the action for one step. An observation that is far outside all that training saw gives a warning.

        Args:
            observation: One observation, as the environment gives it.
            mask: Which values of each discrete action are legal, as in `info["action_mask"]`.
            sample: Whether to sample the action, or else take the likeliest. The default is `self.samples`.

        Returns:
            An action that is ready for `env.step`.

        Raises:
            TetherError: If the observation is not finite or does not fit the space, or if no action is legal.
        """
        actions = self.spaces.actions
        parts = [_checked_part(leaf, observation) if leaf else None for leaf in self.controller.visible_leaves]
        variates = None
        if self.samples if sample is None else sample:
            variates = self._acting.variates(self._rng.standard_normal(actions.noise_size, np.float32))
        inputs = Observation(tuple(parts), self._flat_mask(mask))
        if actions.choices and actions.leaves_no_action(self.spaces.legal(inputs)):
            raise TetherError("the action mask leaves no legal action.")
        self._warn_if_outside(inputs)
        memory = self.memory
        decision = self._acting(inputs, memory, variates)
        self.memory = decision.next_memory
        action = decision.applied_action
        if self.fallback and self.guard_acted:
            last_action = slice(LAST_ACTION, LAST_ACTION + actions.size)
            previous_action = actions.from_units(memory[last_action]) if memory[1] else None
            action = self.fallback.action(inputs, previous_action, takes_over=not memory[0])
            self.memory[last_action] = actions.in_units(action)
        # Indexing with () turns an array of no axes into a scalar, and leaves any other as it is.
        return nest(actions.leaves, [part[()] for part in actions.for_environment(action)])

    def _warn_if_outside(self, observation: Observation) -> None:
        """One warning covers all the steps in a row that are outside."""
        if not self.entries.size:
            return
        vector = self.entries.vector(observation)
        is_outside = self.input_range.is_outside(vector)
        is_new = is_outside.any() and not self._was_outside
        self._was_outside = bool(is_outside.any())
        if is_new:
            index = int(is_outside.argmax())
            result = "The guard hands over." if self.network.guard else "No verdict covers the action."
            message = f"{self.entries.names[index]} is {vector[index]:g}, which is far outside all that training saw."
            warnings.warn(f"{message} {result}", stacklevel=3)

    def replaced(self, **changes: Any) -> "Policy":
        """A new policy, with other values for some arguments of the constructor."""
        return Policy(**self._arguments() | changes)

    def _arguments(self) -> dict[str, Any]:
        names = ("controller", "spaces", "network", "samples", "evidence", "path", "input_range", "fallback")
        return {name: getattr(self, name) for name in names}

    def _identity(self) -> tuple[str, bool]:
        return self.digest(), bool(self.samples)

    def _flat_mask(self, mask: Any) -> np.ndarray | None:
        actions = self.spaces.actions
        if not actions.choices:
            if mask is not None:
                raise TetherError("this policy's actions are continuous, so it takes no mask.")
            return None
        if mask is not None:
            return actions.flatten_mask(mask)
        visible_leaves = self.controller.visible_leaves
        if self.spaces.masked and not any(visible_leaves[index] for index in self.spaces.mask_leaves):
            raise TetherError('this policy was trained with action masks. Pass mask=, as in info["action_mask"].')
        return np.ones(sum(actions.choices), bool)

    def __reduce__(self) -> tuple:
        """Compiled code cannot be copied or sent to another process, so a copy is built afresh."""
        return Policy, tuple(self._arguments().values())

    def __repr__(self) -> str:
        parts = ["sampled" if self.samples else "deterministic"]
        if self.network.linear:
            parts.append("a linear law")
        if self.network.layers or not self.network.linear:
            parts.append(f"hidden {self.network.layers}")
        if self.network.history:
            parts.append(f"history {self.network.history}")
        if self.network.guard:
            parts.append("guarded")
        return f"<Policy, {', '.join(parts)}>"


def _checked_part(leaf: Leaf, observation: Any) -> np.ndarray:
    part = leaf.pick(observation).astype(leaf.stored, copy=False)
    if leaf.faults(part) is not None:
        raise TetherError(f"{leaf.name('observation')} is not finite, or not one of its space's values.")
    return part
