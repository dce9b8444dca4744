"""Runs a controller on NumPy arrays, by whichever of two translations is quicker."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tether.compiling import Compiled, host_device
from tether.policy.explorers import Explorer
from tether.policy.jaxprs import Unsupported
from tether.policy.lowering import lower
from tether.policy.numpy_controller import Decision, NumpyController
from tether.policy.program import NumpyFunction, Program, ProgramTemplate
from tether.spaces import Observation

# A compiled call costs about 100 µs between the steps of a simulator. Beyond this many weights, NumPy costs more.
_MAX_WEIGHTS_IN_NUMPY = 30_000

Decide = Callable[[Observation, np.ndarray, np.ndarray | None], Decision]


class Acting:
    """The methods of an `Explorer`, from NumPy arrays to NumPy arrays, for batches of one size.

    A small controller is lowered to a NumPy program. Any other is compiled, and runs on `device`.
    Either is done once, and `use` then swaps the weights.
    """

    def __init__(self, explorer: Explorer, device: Any = None) -> None:
        self._device = device or host_device()
        self._programs: dict[Any, ProgramTemplate | None] = {}
        self._compiled: dict[Any, Compiled] = {}
        self._structure = jax.tree.structure(explorer)
        self.use(explorer)

    def use(self, explorer: Explorer) -> None:
        """Act with these weights from now on. They must have the shapes of the first."""
        self._explorer = explorer
        self._weights = jax.tree.leaves(explorer)
        self._deciders: dict[Any, Decide] = {}
        self._functions: dict[Any, NumpyFunction] = {}

    def __call__(self, observation: Observation, memory: np.ndarray, variates: np.ndarray | None) -> Decision:
        absent = _absent_inputs(observation, variates)
        if absent not in self._deciders:
            program = self.program(observation, memory, variates)
            decide = NumpyController(program, memory.shape[:-1]) if program else self._compiled_decide(absent)
            self._deciders[absent] = decide
        return self._deciders[absent](observation, memory, variates)

    def program(self, observation: Observation, memory: np.ndarray, variates: np.ndarray | None) -> Program | None:
        """`Explorer.decide` as a NumPy program for inputs like these. None if it is better compiled."""
        absent = _absent_inputs(observation, variates)
        if absent not in self._programs:
            self._programs[absent] = self._lowered_decide(_unbatched((observation, memory, variates), memory.ndim - 1))
        program = self._programs[absent]
        return program.with_weights(self._weights) if program else None

    def variates(self, noise: np.ndarray) -> np.ndarray:
        return self._run_in_numpy(type(self._explorer).variates, noise)

    def log_prob(self, distribution: np.ndarray, action: np.ndarray) -> np.ndarray:
        # The density of a uniform action outside its bounds is 0, and its logarithm is rightly -inf.
        with np.errstate(all="ignore"):
            return self._run_in_numpy(type(self._explorer).decision_log_prob, distribution, action)[..., 0]

    def _run_in_numpy(self, method: Callable[..., Any], *vectors: np.ndarray) -> np.ndarray:
        batch = vectors[0].shape[:-1]
        if (method, batch) not in self._functions:
            program = self._programs.get(method) or lower(method, self._explorer, *_unbatched(vectors, len(batch)))
            self._programs[method] = program
            self._functions[method, batch] = NumpyFunction(program.with_weights(self._weights), batch)
        return self._functions[method, batch](*vectors)[0]

    def _lowered_decide(self, inputs: tuple[Any, ...]) -> ProgramTemplate | None:
        actor = self._explorer.controller.actor
        weight_count = sum(array.size for array in jax.tree.leaves(actor))
        if weight_count > _MAX_WEIGHTS_IN_NUMPY or not actor.takes_vectors:
            return None
        try:
            return lower(type(self._explorer).decide, self._explorer, *inputs)
        except Unsupported:
            return None

    def _compiled_decide(self, absent: Any) -> Decide:
        structure = self._structure

        def decide(weights: list, parts: tuple, mask: Any, memory: Any, variates: Any) -> Any:
            """Each array that leaves a compiled call takes time, so the decision leaves as one."""
            decision = jax.tree.unflatten(structure, weights).decide(Observation(parts, mask), memory, variates)
            return jax.numpy.concatenate(decision, -1)

        compiled = self._compiled.setdefault(absent, Compiled(decide))
        weights = jax.device_put(self._weights, self._device)
        action_size = self._explorer.controller.actor.actions.size

        def call(observation: Observation, memory: np.ndarray, variates: np.ndarray | None) -> Decision:
            joined = np.array(compiled(weights, observation.parts, observation.mask, memory, variates))
            memory_end = 2 * action_size + memory.shape[-1]
            return Decision(
                action=joined[..., :action_size],
                applied_action=joined[..., action_size : 2 * action_size],
                next_memory=joined[..., 2 * action_size : memory_end],
                distribution=joined[..., memory_end:],
            )

        return call


def _absent_inputs(observation: Observation, variates: np.ndarray | None) -> tuple[bool, ...]:
    """Whether each input is None. The controller is translated separately for each combination."""
    return tuple([array is None for array in (*observation.parts, observation.mask, variates)])


def _unbatched(arrays: Any, batch_axes: int) -> Any:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape[batch_axes:], array.dtype), arrays)
