"""A trained policy as users hold it."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from tether.errors import TetherError
from tether.policy.acting import Acting
from tether.policy.controller import Controller, weights_digest
from tether.policy.explorers import Explorer
from tether.policy.networks import Network
from tether.spaces import Leaf, Observation, Spaces, nest


class Policy:
    """Chooses actions for one environment. Its public names are `act`, `reset`, `samples` and `verdicts`."""

    def __init__(
        self,
        controller: Controller,
        spaces: Spaces,
        network: Network,
        samples: bool = False,
        evidence: Any = None,
        path: Path | None = None,
    ) -> None:
        """`evidence` is that of these weights, acting as `samples` says. `path` is its run's folder, or its file."""
        self.path = path
        self.controller = jax.device_get(controller)
        self.spaces, self.network, self.samples = spaces, network, samples
        self._acting = Acting(Explorer(self.controller))
        self._rng = np.random.default_rng()
        self._evidence, self._judged = evidence, evidence and (self.digest(), bool(samples))
        self.reset()

    @property
    def verdicts(self) -> dict[str, Any]:
        """The `Verdict` on each limit, by its name. It is empty unless these weights were judged, acting this way."""
        return dict(evidence.verdicts) if (evidence := self.evidence) else {}

    @property
    def evidence(self) -> Any:
        """Its limits always, and what was found for as long as nothing has changed."""
        unchanged = not self._evidence or self._judged == (self.digest(), bool(self.samples))
        return self._evidence if unchanged else self._evidence.judged(None)

    def digest(self) -> str:
        """Of its weights and statistics."""
        return weights_digest(self.controller)

    def reset(self, seed: int | None = None) -> None:
        """Clears the memory: call it at the start of each episode. `seed` makes sampled actions repeatable."""
        self.memory = self.controller.initial_memory()
        if seed is not None:
            self._rng = np.random.default_rng(seed)

    def act(self, observation: Any, *, mask: Any = None, sample: bool | None = None) -> Any:
        """An action that is ready for `env.step`. Left out, `sample` is `self.samples`."""
        parts = tuple(leaf and _part(leaf, observation) for leaf in self.controller.actor.visible_leaves)
        actions = self.spaces.actions
        sampling = self.samples if sample is None else sample
        variates = None
        if sampling:
            variates = self._acting.variates(self._rng.standard_normal(actions.noise_size, np.float32))
        seen = Observation(parts, self._legal(mask))
        if actions.choices and actions.stuck(self.spaces.legal(seen)):
            raise TetherError("the action mask leaves no legal action.")
        decision = self._acting(seen, self.memory, variates)
        self.memory = decision.next_memory
        return nest(actions.leaves, [part[()] for part in actions.for_environment(decision.applied_action)])

    def _legal(self, mask: Any) -> np.ndarray | None:
        actions = self.spaces.actions
        if not actions.choices:
            if mask is not None:
                raise TetherError("this policy's actions are continuous, so it takes no mask.")
            return None
        if mask is None:
            if self.spaces.masked and not any(
                self.controller.actor.visible_leaves[index] for index in self.spaces.mask_leaves
            ):
                raise TetherError('this policy was trained with action masks. Pass mask=, as in info["action_mask"].')
            return np.ones(sum(actions.choices), bool)
        return actions.flatten_mask(mask)

    def __reduce__(self) -> tuple:
        """Compiled code cannot be copied or sent to another process, so it is made again."""
        return Policy, (self.controller, self.spaces, self.network, self.samples, self.evidence, self.path)

    def __repr__(self) -> str:
        return f"<Policy, {'sampled' if self.samples else 'greedy'}, hidden {self.network.hidden}>"


def _part(leaf: Leaf, observation: Any) -> np.ndarray:
    part = leaf.pick(observation).astype(leaf.stored, copy=False)
    if leaf.faults(part) is not None:
        raise TetherError(f"{leaf.name('observation')} is not finite, or not one of its space's values.")
    return part
