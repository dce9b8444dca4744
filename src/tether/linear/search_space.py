"""The linear laws among which training may choose: those near a first law that remove an offset, and do not chatter."""

from typing import Annotated, Any, NamedTuple

import numpy as np

from tether.linear import directions, laws
from tether.linear.recording import Recording
from tether.linear.signals import measurement_noise
from tether.policy.linear_law import LinearLaw
from tether.settings import Setting

# With no controller to go by, a law's moves at steady state may have this standard deviation, before `max_chatter`
# multiplies it. It is 0.1% of an actuator's range.
_USUAL_CHATTER = 2e-3
# A law keeps at least this share of the origin's integral action, so that training cannot trade it away.
_MIN_INTEGRAL_SHARE = 0.25

MaxChatter = Annotated[
    float | None,
    Setting(
        "The most that a linear law may move at steady state, as a multiple of what the starting controller does", low=1
    ),
]


class LawSpace(NamedTuple):
    """A point of it has a coordinate for each direction of each actuator. The point 0 is the `origin`."""

    origin: LinearLaw
    directions: directions.Directions
    noise: np.ndarray  # of each of the law's signals
    max_chatter: np.float32

    @staticmethod
    def blank(law: LinearLaw) -> "LawSpace":
        """A space of the right shape, for use until the law's episodes have been recorded."""
        no_directions = np.zeros(directions.directions_shape(law), np.float32)
        return LawSpace(law, no_directions, np.zeros(len(law.signals.bias), np.float32), np.float32(0))

    @staticmethod
    def around(
        law: LinearLaw, recording: Recording, copy: LinearLaw | None, chatter_ratio: float | None, moves_start: bool
    ) -> "LawSpace":
        """`copy` is the law that copies the user's controller. A law may chatter `chatter_ratio` times as much."""
        noise = measurement_noise(recording, law.signals(recording.observed))
        max_chatter = np.inf
        if chatter_ratio:
            usual = laws.chatter(copy, noise) if copy else _USUAL_CHATTER * law.actuators
            max_chatter = max(chatter_ratio * usual, laws.chatter(law, noise), laws.NEGLIGIBLE_CHATTER)
        return LawSpace(
            origin=law,
            directions=directions.directions(law, recording, moves_start).astype(np.float32),
            noise=noise.astype(np.float32),
            max_chatter=np.float32(max_chatter),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """That of a point: [actuator, direction]."""
        return self.directions.shape[:2]

    def law_at(self, point: Any) -> LinearLaw:
        """Takes NumPy and JAX arrays alike."""
        return directions.moved(self.origin, self.directions, point)

    def excesses(self, law: LinearLaw) -> Any:
        """How far a law is beyond the bounds on its integral action and its chatter, as shares. It has a gradient."""
        xp = law.integral.__array_namespace__()
        original = (self.origin.integral**2).sum(1)
        lost = _MIN_INTEGRAL_SHARE * original - (law.integral * self.origin.integral).sum(1)
        return xp.append(
            lost / xp.where(original > 0, original, 1), laws.chatter(law, self.noise) / self.max_chatter - 1
        )

    def allows(self, point: np.ndarray) -> bool:
        law = self.law_at(point)
        return laws.moves_die_out(law) and bool((self.excesses(law) <= 0).all())


def nearest_allowed(space: LawSpace | None, point: np.ndarray, shrink: float) -> np.ndarray:
    """The first allowed point on the way to the origin. Coordinates after those of the law are shrunk with them."""
    while space and np.abs(point).max() > 1e-6 and not space.allows(point.ravel()[: np.prod(space.shape)]):
        point = shrink * point
    return point
