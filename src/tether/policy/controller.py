"""What acts: the controller that is shipped, and the explorers that wrap it in training."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tether.plain_actor import PlainActor
from tether.policy.networks.actor import Actor
from tether.policy.networks.distribution import Distribution
from tether.policy.networks.network import Network
from tether.policy.networks.normaliser import Normaliser
from tether.spaces import Observation, Spaces

_STRETCH = 8


class Controller(eqx.Module):
    """With `squashed`, continuous entries reach the environment through a tanh; without, they are clipped."""

    actor: Actor
    normaliser: Normaliser
    squashed: bool = eqx.field(static=True, default=False)

    @staticmethod
    def create(
        rng: np.random.Generator, spaces: Spaces, network: Network, *, squashed: bool = False, varying: bool = False
    ) -> "Controller":
        normaliser = Normaliser.create(spaces, network.normalise_observations)
        return Controller(Actor(rng, spaces, network, varying=varying), normaliser, squashed)

    @property
    def squash(self) -> Callable[[Any], Any]:
        """From raw actions to what `Actions.decode` takes, in NumPy or JAX.

        It is a plain function because looking up a module's method costs more than acting does.
        """
        return (lambda action: action.__array_namespace__().tanh(action)) if self.squashed else lambda action: action


class Explorer(eqx.Module):
    """Draws a controller's actions from its own distribution. A subclass that `draw`s otherwise says how often."""

    controller: Controller

    @property
    def noise_size(self) -> int:
        return self.controller.actor.actions.noise_size

    @property
    def random_share(self) -> Any:
        """The share of its actions that do not come from the controller's distribution."""
        return 0

    def shaped(self, noise: Float[Any, "time copy noise"]) -> Any:
        """A rollout's noise, from independent standard normal numbers in NumPy or JAX."""
        return noise

    def draw(self, distribution: Distribution, noise: Array) -> Array:
        return distribution.sample(noise)

    def plain(self) -> PlainActor | None:
        """The same in NumPy, where there is such a thing, from arrays on the host."""
        controller = self.controller
        return None if self.random_share else controller.actor.plain(controller.normaliser, controller.squashed)

    def act(self, observation: Observation, memory: Array | None, noise: Array | None) -> tuple[Array, Array]:
        """The raw action and the next memory. It is greedy without `noise`."""
        distribution, memory = self.controller.actor.step(self.controller.normaliser(observation), memory)
        return distribution.mode() if noise is None else self.draw(distribution, noise), memory


def _correlated(noise: Float[Any, "time copy noise"], correlation: float) -> Any:
    """Each stretch's mean grows and the rest shrinks, so that every number is still standard normal."""
    time = np.arange(len(noise))
    peers = (time - time % _STRETCH)[:, None] + np.arange(_STRETCH)
    real = (peers < len(noise)).astype(np.float32)[..., None, None]
    count = real.sum(1)
    mean = (noise[np.minimum(peers, len(noise) - 1)] * real).sum(1) / count
    return math.sqrt(1 - correlation) * (noise - mean) + np.sqrt(1 + (count - 1) * correlation) * mean


class EpsilonExplorer(Explorer):
    """Draws a share `epsilon` of actions uniformly."""

    epsilon: Array
    held_steps: int = eqx.field(static=True, default=1)
    correlation: float = eqx.field(static=True, default=0)

    @property
    def noise_size(self) -> int:
        return 1 + super().noise_size

    @property
    def random_share(self) -> Any:
        return self.epsilon

    def shaped(self, noise: Float[Any, "time copy noise"]) -> Any:
        """Fresh noise cancels out, and never reaches a far reward. So it has a `correlation` within each stretch of
        steps, and while all actions are random, every other copy keeps each for `held_steps`.
        """
        if self.held_steps == 1 and not self.correlation:
            return noise
        time, num_envs = np.indices(noise.shape[:2])
        kept = noise[time - np.where(num_envs % 2, 0, time % self.held_steps), num_envs]
        xp = noise.__array_namespace__()
        return xp.where(xp.asarray(self.epsilon) == 1, kept, _correlated(noise, self.correlation))

    def draw(self, distribution: Distribution, noise: Array) -> Array:
        coin, noise = 0.5 + 0.5 * jax.lax.erf(noise[..., :1] / math.sqrt(2)), noise[..., 1:]
        uniform = distribution.sample_uniform(noise, squashed=self.controller.squashed)
        return jnp.where((coin < self.epsilon) | (self.epsilon == 1), uniform, distribution.sample(noise))

    def plain(self) -> PlainActor | None:
        plain = Explorer(self.controller).plain()
        return plain and plain._replace(epsilon=float(self.epsilon))

    def log_prob(self, observation: Observation, action: Array) -> Array:
        distribution = self.controller.actor(self.controller.normaliser(observation))
        return distribution.log_prob_exploring(action, self.epsilon, squashed=self.controller.squashed)
