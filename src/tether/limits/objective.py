"""What an update rule is asked to do: the reward, and how the limits bear on it just now."""

import dataclasses
from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from tether.experience.rollout import Rollout
from tether.limits.gauge import Gauge, Reading
from tether.limits.limit import Limit
from tether.limits.multipliers import PID, Control, Lagrangian
from tether.limits.penalty import P3O
from tether.limits.steps import CPO, PCPO

Way = Lagrangian | PID | CPO | PCPO | P3O
WAYS: dict[str, type[Way]] = {way.name: way for way in (Lagrangian, PID, CPO, PCPO, P3O)}

# A multiplier's gains are per update of at least this many steps; smaller updates take their share.
_PACE_STEPS = 512
# A run with fewer updates than this has less time to find its multipliers, so they move faster, up to so many times.
_UNHURRIED_UPDATES, _MOST_HASTE = 250, 4
# Where episodes can end early, some multipliers are held under a cap, which opens over the run or over these steps.
# That of a sum opens only this far while an event is over its aim.
_FIRST_CAP, _YOUTH_STEPS, _WHILE_FAILING = 0.1, 500_000, 0.08
_HEDGING, _LEAST_STAKE = 0.04, 0.01
# At a multiplier of 1, sampled advantages of an event weigh this many times what the spreads say. Not where the greedy
# policy is steered: there the samples have events that it has not, and would push it further inside than it need be.
_EVENT_PRICE = 4.0


class Objective(eqx.Module):
    """With no limits there is one signal, `way` is None, and the weights are just [1]."""

    gauge: Gauge
    control: Control
    way: Way | None = eqx.field(static=True)

    @staticmethod
    def create(
        limits: Sequence[Limit] = (), way: Way | None = None, budget: int = 1, greedy: bool = False
    ) -> "Objective":
        control = Control(*jnp.zeros((3, len(limits)), jnp.float32))
        return Objective(Gauge.create(limits, budget, greedy), control, way if limits else None)

    @property
    def excess(self) -> Float[Array, " limit"]:
        """By how much the mean cost advantage of a step must fall in this update; negative where it may rise."""
        assert isinstance(self.way, CPO | PCPO | P3O)
        return self.way.correction * self.gauge.read().excess

    @property
    def baseline(self) -> Float[Array, " signal"]:
        return self.gauge.baseline

    @property
    def weights(self) -> Float[Array, " signal"]:
        """How much each standardised signal counts."""
        multipliers = self.control.multipliers
        return jnp.concatenate([jnp.ones(1), -multipliers]) / (1 + multipliers.sum())

    def sizes(self, measured: Float[Array, " signal"], unit: Array) -> Float[Array, " signal"]:
        """What to divide each signal's advantages by, given their typical sizes. Both are in multiples of `unit`.

        Once a cost has become rare, what is left of its advantages is the critic's error, and must not be blown up to
        the size of the reward's. So a cost never weighs more, against the reward, than their spreads over the run say.
        """
        if self.way is None:
            return measured
        return jnp.maximum(measured, self._by_spreads(measured, unit))

    def sampled_sizes(self, measured: Float[Array, " signal"], unit: Array) -> Float[Array, " signal"]:
        """The same for advantages that come from sampled returns, and not from a critic.

        Those of an event are mostly chance, and a policy that has settled on a gamble has next to none in reward. By
        their sizes no multiplier would be price enough to bring it back. So an event is priced by the spreads alone,
        and all sizes then grow together, which keeps the mixture standardised.
        """
        if self.way is None:
            return measured
        priced = self._by_spreads(measured, unit) / (1 if self.gauge.greedy else _EVENT_PRICE)
        sizes = jnp.where(jnp.append(False, self.gauge.events), priced, self.sizes(measured, unit))
        return sizes * (jnp.abs(self.weights) @ jnp.maximum(measured / sizes, 1))

    def _by_spreads(self, measured: Float[Array, " signal"], unit: Array) -> Float[Array, " signal"]:
        history = self.gauge.history
        # Where episodes can end early, even a reward that never varies is something to lose.
        at_stake = jnp.where(self.gauge.extent.even, _LEAST_STAKE, 1) * history.mean[0]
        spreads = history.spread.at[0].set(jnp.hypot(history.spread[0], at_stake)) / unit
        return measured[0] * spreads / spreads[0]

    @property
    def hedging(self) -> Array | float:
        """The weight of a bonus for the entropy of discrete choices.

        Under limits the best policy mixes actions whose mixed advantages tie. With no bonus, a multiplier drives it
        from one pure choice to another, each harder to leave than the last.
        """
        # It fades with the reward's weight, or under large multipliers it would drown the reward.
        return _HEDGING * jnp.minimum(1, 2 * self.weights[0]) if isinstance(self.way, Lagrangian | PID) else 0.0

    def seeing(self, rollout: Rollout) -> "Objective":
        gauge, control = self.gauge.seeing(rollout), self.control
        if isinstance(self.way, Lagrangian | PID):
            batch = rollout.age.size
            updates = gauge.budget / max(batch, _PACE_STEPS)
            pace = min(1, batch / _PACE_STEPS) * jnp.clip(_UNHURRIED_UPDATES / updates, 1, _MOST_HASTE)
            reading = gauge.read()
            control = self.way.adjust(control, jnp.clip(reading.violations, -1, 3), pace)
            most = _caps(gauge, reading, self.way.max_multiplier)
            control = Control(
                jnp.minimum(control.multipliers, most), jnp.minimum(control.integral, most), control.smoothed
            )
        return dataclasses.replace(self, gauge=gauge, control=control)


def _caps(gauge: Gauge, reading: Reading, most: float) -> Float[Array, " limit"]:
    """How high each multiplier may be by now.

    A policy that is pressed not to fail before it has learned its task learns to do nothing. So an event's cap opens
    late, unless most episodes go on having it. One that is pressed to spend little while it still fails learns a
    reckless way, and keeps it. So the cap of a sum that failing would cut short also waits for the events, unless the
    sum is far over its limit.
    """
    age = jnp.minimum(gauge.history.total / jnp.minimum(gauge.budget, _YOUTH_STEPS), 1)
    failing = (gauge.events & (reading.violations > 0)).any()
    event = _FIRST_CAP + most * (age * jnp.maximum(age, gauge.estimate.broken)) ** 2
    total = _FIRST_CAP * jnp.maximum(reading.violations, 1) ** 2 + most * age**4 * jnp.where(failing, _WHILE_FAILING, 1)
    return jnp.where(reading.tempting, total, jnp.where(gauge.events & ~gauge.extent.even, event, jnp.inf))
