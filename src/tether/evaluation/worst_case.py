"""The worst that a cost can be. Without that, no number of episodes can prove a bound on its mean."""

import math
from typing import NamedTuple

from tether.envs.environment import Environment
from tether.expressions.expression import Expression
from tether.expressions.ranges import step_range
from tether.limits.limit import Limit
from tether.spaces import Spaces


class WorstCase(NamedTuple):
    """What is known before any episode is played. Each field is infinite where it is not known.

    `cost` is the most that an episode can cost, or under a limit per step, a step. `step_cost` is what was derived for
    one step. Under a floor, both are negated. `steps` is the most that an episode can last.
    """

    cost: float = math.inf
    step_cost: float = math.inf
    steps: float = math.inf

    @staticmethod
    def of(limit: Limit, environment: Environment) -> "WorstCase":
        return WorstCase.derived(limit, environment.spaces, environment.time_limit)

    @staticmethod
    def derived(limit: Limit, spaces: Spaces | None = None, time_limit: int | None = None) -> "WorstCase":
        """The tighter of what the user stated and what follows from the cost's expression."""
        steps = time_limit or math.inf
        stated = math.inf if limit.worst_case is None else limit.sign * limit.worst_case
        function = limit.as_cost().function
        if spaces is None or not isinstance(function, Expression):
            return WorstCase(stated, steps=steps)

        def most(last: bool) -> float:
            return max(limit.sign * end for end in step_range(function.text, spaces, last=last))

        earlier_step = most(last=False)
        last_step = most(last=True)
        step_cost = max(earlier_step, last_step)
        if limit.per == "step":
            return WorstCase(min(stated, step_cost), step_cost, steps)
        # If no step before the last can add to the sum, the shortest episode is the worst.
        earlier_steps = earlier_step * (steps - 1) if earlier_step > 0 and steps > 1 else 0
        return WorstCase(min(stated, earlier_steps + last_step), step_cost, steps)

    def suffices(self, limit: Limit) -> bool:
        """Whether it allows a proof. Per step, one very long episode could outweigh all the rest."""
        return math.isfinite(self.cost) and (limit.per == "episode" or math.isfinite(self.steps))

    def what_is_missing(self, limit: Limit) -> str:
        """What the user can give to make the mean provable, as an instruction."""
        extreme = "most" if limit.sign > 0 else "least"
        state = (
            f"state the {extreme} that any {limit.per} could give, with worst_case or --worst-case {limit.name}=VALUE"
        )
        cap = "say how long an episode can last, with max_episode_steps or --max-episode-steps"
        if limit.per == "step":
            missing = {state: self.cost, cap: self.steps}
            return ", and ".join(words for words, value in missing.items() if not math.isfinite(value))
        return f"{cap}, or {state}" if math.isfinite(self.step_cost) else state
