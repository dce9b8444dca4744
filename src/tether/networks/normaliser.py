"""Standardises observations by running statistics."""

import equinox as eqx
import jax.numpy as jnp

from tether.maths.moments import Moments
from tether.spaces import Observation, Spaces

MOST_DEVIATIONS = 10.0


class Normaliser(eqx.Module):
    """Keeps moments for each `box` leaf. Other leaves, and leaves that are absent, pass through."""

    moments: tuple[Moments | None, ...]

    @staticmethod
    def create(spaces: Spaces, enabled: bool) -> "Normaliser":
        return Normaliser(
            tuple(Moments.of_nothing(x.shape) if enabled and x.kind == "box" else None for x in spaces.observation)
        )

    def __call__(self, observation: Observation) -> Observation:
        parts = tuple(
            part
            if moments is None or part is None
            else jnp.clip((part - moments.mean) / moments.spread, -MOST_DEVIATIONS, MOST_DEVIATIONS)
            for moments, part in zip(self.moments, observation.parts, strict=True)
        )
        return Observation(parts, observation.mask)

    def seeing(self, observation: Observation) -> "Normaliser":
        pairs = zip(self.moments, observation.parts, strict=True)
        return Normaliser(tuple(None if moments is None else moments.seeing(part) for moments, part in pairs))
