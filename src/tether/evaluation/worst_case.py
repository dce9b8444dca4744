"""The worst that a cost can be. Without that, no number of episodes can prove a bound on the cost's mean."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from tether.envs.environment import Environment
from tether.expressions.expression import Expression
from tether.expressions.ranges import step_range
from tether.limits.limit import Limit
from tether.spaces import Spaces


class WorstCase(NamedTuple):
    """What is known about one limit's cost before any episode is played.

    Each field is infinite where it is not known. For a lower limit, `limit.sign` is -1 and the two costs are negated.

    Attributes:
        cost: The most that an episode can cost. Under a limit per step, it is the most that a step can cost.
        step_cost: The most that one step can cost, as derived from the cost's expression.
        steps: The most steps that an episode can last.
    """

    cost: float = math.inf
    step_cost: float = math.inf
    steps: float = math.inf

    @staticmethod
    def of(limit: Limit, environment: Environment) -> "WorstCase":
        return WorstCase.derived(limit, environment.spaces, environment.time_limit, environment.known_values)

    @staticmethod
    def derived(
        limit: Limit,
        spaces: Spaces | None = None,
        time_limit: int | None = None,
        known: Mapping[str, Any] | None = None,
    ) -> "WorstCase":
        """The tighter of what the user stated and what follows from the cost's expression."""
        steps = time_limit or math.inf
        stated = math.inf if limit.worst_case is None else limit.sign * limit.worst_case
        function = limit.as_cost().function
        if function is None and known and limit.name in known:
            function = Expression(f"info[{limit.name!r}]")
        if spaces is None or not isinstance(function, Expression):
            return WorstCase(cost=stated, steps=steps)

        def max_step_cost(is_last_step: bool) -> float:
            return max(limit.sign * end for end in step_range(function.text, spaces, last=is_last_step, known=known))

        earlier_step_cost = max_step_cost(is_last_step=False)
        last_step_cost = max_step_cost(is_last_step=True)
        step_cost = max(earlier_step_cost, last_step_cost)
        if limit.per == "step":
            return WorstCase(cost=min(stated, step_cost), step_cost=step_cost, steps=steps)

        # If no step before the last can add to the sum, the worst episode has only its last step.
        episode_cost = last_step_cost
        if earlier_step_cost > 0 and steps > 1:
            episode_cost += earlier_step_cost * (steps - 1)
        return WorstCase(cost=min(stated, episode_cost), step_cost=step_cost, steps=steps)

    def as_stated(self, limit: Limit) -> float:
        """`cost` with the sign that the user would give it."""
        # Adding 0.0 turns a negative zero into 0.
        return limit.sign * self.cost + 0.0

    def allows_proof(self, limit: Limit) -> bool:
        """Whether enough is known to prove the limit's mean.

        A limit per step needs a time limit too, because one very long episode could outweigh all the rest.
        """
        return math.isfinite(self.cost) and (limit.per == "episode" or math.isfinite(self.steps))

    def what_is_missing(self, limit: Limit) -> str:
        """An instruction that tells the user what to give, to make the mean provable."""
        extreme = "most" if limit.sign > 0 else "least"
        give_worst_case = (
            f"state the {extreme} that any {limit.per} could give, with worst_case or --worst-case {limit.name}=VALUE"
        )
        give_time_limit = "say how long an episode can last, with max_episode_steps or --max-episode-steps"
        if limit.per == "step":
            instructions = []
            if not math.isfinite(self.cost):
                instructions.append(give_worst_case)
            if not math.isfinite(self.steps):
                instructions.append(give_time_limit)
            return ", and ".join(instructions)
        if math.isfinite(self.step_cost):
            return f"{give_time_limit}, or {give_worst_case}"
        return give_worst_case
