"""What an update rule is asked to do: the reward, and how the limits bear on it just now."""

import dataclasses
from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tether.experience.rollout import Rollout
from tether.limits.estimate import Estimate
from tether.limits.limit import Limit
from tether.limits.multipliers import PID, Control, Lagrangian
from tether.limits.penalty import P3O
from tether.limits.steps import CPO, PCPO
from tether.limits.verdict import FEWEST_EPISODES, MOST_EPISODES

Way = Lagrangian | PID | CPO | PCPO | P3O
WAYS: dict[str, type[Way]] = {way.name: way for way in (Lagrangian, PID, CPO, PCPO, P3O)}

# The share of the training budget that the final verdict may spend on top.
VERDICT_SHARE = 0.1
# Training aims this many of the verdict's standard errors inside a limit, within these shares of the limit.
_MARGIN_ERRORS, _LEAST_MARGIN, _MOST_MARGIN = 4.0, 0.02, 0.4
# A multiplier's gains are per update of at least this many steps; smaller updates take their share.
_PACE_STEPS = 512
# A run with fewer updates than this has less time to find its multipliers, so they move faster, up to so many times.
_UNHURRIED_UPDATES, _MOST_HASTE = 250, 4
_HEDGING = 0.04


class Objective(eqx.Module):
    """With no limits there is one signal, `way` is None, and the weights are just [1]."""

    estimate: Estimate
    control: Control
    verdict_steps: Array
    way: Way | None = eqx.field(static=True)
    at_most: tuple[float, ...] = eqx.field(static=True)
    per_episode: tuple[bool, ...] = eqx.field(static=True)

    @staticmethod
    def create(limits: Sequence[Limit] = (), way: Way | None = None, verdict_steps: int = 0) -> "Objective":
        return Objective(
            Estimate.of_nothing(1 + len(limits)),
            Control(*jnp.zeros((3, len(limits)), jnp.float32)),
            jnp.float32(verdict_steps),
            way if limits else None,
            tuple(limit.at_most for limit in limits),
            tuple(limit.per == "episode" for limit in limits),
        )

    @property
    def signals(self) -> int:
        return 1 + len(self.at_most)

    @property
    def _span(self) -> Float[Array, " limit"]:
        """The steps that each limit is stated over. This is the one conversion between its units and a step's."""
        return jnp.where(np.array(self.per_episode, bool), self.estimate.length, 1)

    @property
    def costs(self) -> Float[Array, " limit"]:
        """In the user's units."""
        return self.estimate.rate[1:] * self._span

    @property
    def finished_costs(self) -> Float[Array, " limit"]:
        """Of recent whole episodes. It lags, but unlike `costs` it does not dip while late costs are yet to come."""
        estimate = self.estimate
        return estimate.mean[1:] * jnp.where(
            np.array(self.per_episode, bool), 1, 1 / jnp.maximum(estimate.finished_length, 1)
        )

    @property
    def known(self) -> Array:
        return self.estimate.known | ~np.array(self.per_episode, bool)

    @property
    def aims(self) -> Float[Array, " limit"]:
        """Far enough inside each limit that the verdict can come out `met`."""
        limits, estimate = np.array(self.at_most, np.float32), self.estimate
        episodes = jnp.clip(self.verdict_steps / estimate.length, FEWEST_EPISODES, MOST_EPISODES)
        error = jnp.sqrt(estimate.variance[1:] / episodes) * self._span / estimate.length
        return jnp.asarray(limits) - jnp.clip(
            _MARGIN_ERRORS * error, _LEAST_MARGIN * abs(limits), _MOST_MARGIN * abs(limits)
        )

    @property
    def _over(self) -> Float[Array, " limit"]:
        """How far each cost is over its aim. An unknown cost leaves no room."""
        over = self.costs - self.aims
        return jnp.where(self.known, over, jnp.maximum(over, 0))

    @property
    def excess(self) -> Float[Array, " limit"]:
        """By how much the mean cost advantage of a step must fall in this update; negative where it may rise."""
        assert isinstance(self.way, CPO | PCPO | P3O)
        return self.way.correction * self._over / self._span

    @property
    def weights(self) -> Float[Array, " signal"]:
        """How much each standardised signal counts."""
        multipliers = self.control.multipliers
        return jnp.concatenate([jnp.ones(1), -multipliers]) / (1 + multipliers.sum())

    @property
    def hedging(self) -> Array | float:
        """The weight of a bonus for the entropy of discrete choices.

        Under limits the best policy mixes actions whose mixed advantages tie. With no bonus, a multiplier drives it
        from one pure choice to another, each harder to leave than the last.
        """
        # It fades with the reward's weight, or under large multipliers it would drown the reward.
        return _HEDGING * jnp.minimum(1, 2 * self.weights[0]) if isinstance(self.way, Lagrangian | PID) else 0.0

    def seeing(self, rollout: Rollout) -> "Objective":
        seen = dataclasses.replace(self, estimate=self.estimate.seeing(rollout))
        if not isinstance(self.way, Lagrangian | PID):
            return seen
        # A limit of zero has no scale of its own, so there any cost counts as a full violation.
        limits = np.abs(np.array(self.at_most, np.float32))
        violation = jnp.clip(seen._over / jnp.where(limits > 0, limits, jnp.abs(seen.costs) + 1e-12), -1, 3)
        batch = rollout.age.size
        updates = self.verdict_steps / VERDICT_SHARE / max(batch, _PACE_STEPS)
        pace = min(1, batch / _PACE_STEPS) * jnp.clip(_UNHURRIED_UPDATES / updates, 1, _MOST_HASTE)
        return dataclasses.replace(seen, control=self.way.adjust(self.control, violation, pace))
