"""How often a guard acted in an evaluation."""

from dataclasses import dataclass

from tether.evaluation.episodes import Episodes

WITH_FALLBACK = "It was given with the guard's fallback"


@dataclass(frozen=True)
class GuardUse:
    """How often a guard acted.

    Attributes:
        fallback: The fallback's name, or its expression.
        step_share: The share of the steps in which the fallback had control.
        episode_share: The share of the episodes that had such a step.
    """

    fallback: str
    step_share: float
    episode_share: float

    @staticmethod
    def of(fallback: str, episodes: Episodes) -> "GuardUse":
        counts = episodes.interventions
        return GuardUse(fallback, float(counts.sum() / episodes.lengths.sum()), float((counts > 0).mean()))

    def __str__(self) -> str:
        shares = f"{100 * self.step_share:.3g}% of steps and {100 * self.episode_share:.3g}% of episodes"
        return f"the fallback {self.fallback} acted in {shares}"
