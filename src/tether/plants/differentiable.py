"""Advances a plant's equations by one control step, with a gradient for the states and the actuators' positions."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.maths.differences import with_finite_differences
from tether.plants.definition import Definition
from tether.plants.episode import Advanced, Episode, advance_model
from tether.plants.equations import EquationDynamics, Solved


def advance_differentiably(
    state_scales: np.ndarray, definition: Definition, dynamics: EquationDynamics, episode: Episode, start: Solved
) -> Advanced:
    """Do as `advance_model` does."""
    fixed_episode, fixed_start = jax.lax.stop_gradient((episode, start))
    # Of each actuator's past positions, one reaches the model in this step. With a fractional delay, two do.
    rows = 2 if definition.has_fractional_delay else 1
    lags = jnp.floor(fixed_episode.input_delays) + np.arange(rows)[:, None]
    arrives = np.arange(len(episode.positions))[:, None, None] == lags  # [lag, row, input]
    arriving = (arrives * episode.positions[:, None]).sum(0)
    computed = [*definition.states, *definition.outputs]
    sampled = definition.observe if definition.has_fractional_delay else []

    def advance(point: Array) -> tuple[Array, Advanced]:
        state, moved = jnp.split(point, [len(state_scales)])
        positions = jnp.where(arrives.any(1), (arrives * moved.reshape(lags.shape)).sum(1), fixed_episode.positions)
        advanced = advance_model(
            definition, dynamics, fixed_episode._replace(positions=positions), fixed_start._replace(state=state)
        )
        results = [advanced.values[name] for name in computed] + [advanced.samples[name] for name in sampled]
        return jnp.stack(results), advanced

    scales = np.concatenate([state_scales, *[np.ptp(definition.input_bounds, axis=0)] * rows])
    results, advanced = with_finite_differences(advance, jnp.append(start.state, arriving), scales)
    values = advanced.values | dict(zip(computed, results, strict=False))
    samples = values | dict(zip(sampled, results[len(computed) :], strict=True))
    return Advanced(advanced.state._replace(state=results[: len(state_scales)]), values, samples)
