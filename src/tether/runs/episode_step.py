"""What the training steps of `CMAES` and `ModelGradient` share, since both learn from whole episodes of their own."""

import time
from typing import Any

import equinox as eqx
import jax
import numpy as np

from tether.algorithms.contract import Report
from tether.evaluation.episodes import Episodes
from tether.training import metrics
from tether.training.candidates import Candidate, with_candidate
from tether.training.metrics import EpisodeTotals, RunningEstimates
from tether.training.setup import Setup
from tether.training.state import Learner, State
from tether.training.step import next_progress, timing_metrics


class EpisodeStep:
    """The base of a `training.step.Step`. The run's clock starts when this is made."""

    def __init__(self, setup: Setup, first: State) -> None:
        self._plan = setup.plan
        self._environment = setup.environment
        self._placement = setup.placement
        self._clock_origin = time.perf_counter() - first.progress.seconds

    @property
    def _learns_normaliser(self) -> bool:
        """A trained network keeps its statistics, and a linear law has none."""
        network = self._plan.network
        if network.linear:
            return bool(network.layers or network.memory) and not self._plan.keeps_actor
        return not self._plan.started

    def _finish(
        self,
        state: State,
        learner: Learner,
        episodes: Episodes,
        estimates: RunningEstimates,
        report: Report,
        steps: int,
        seen: Any,
        failures: int = 0,
    ) -> tuple[State, dict[str, Any]]:
        """Count the episodes, keep the policy as a candidate for the final selection, and make the line of metrics."""
        plan = self._plan
        explorer = learner.algorithm_state.explorer
        breaches = episodes.breaches(plan.limits)
        totals = EpisodeTotals(
            episodes=np.int32(episodes.num_episodes),
            steps=episodes.lengths.sum(),
            rewards_and_costs=episodes.totals.sum(0),
            breaches=breaches,
            unfinished_breaches=np.zeros_like(breaches),
        )
        before = state.progress
        after = next_progress(before, totals, steps, failures, time.perf_counter() - self._clock_origin)
        after = after._replace(seen=seen)
        candidate = Candidate.of(explorer.controller, estimates, after.steps)
        # The evaluation after training reads from this estimate whether episodes end, and how long they are.
        estimate = learner.objective.estimator.estimate._replace(
            episodes=_on_device(episodes.cut.mean() < 0.5), length=_on_device(episodes.lengths.mean())
        )
        learner = eqx.tree_at(lambda tree: tree.objective.estimator.estimate, learner, estimate)
        state = state._replace(
            learner=self._placement.put(learner),
            explorer=explorer,
            # Each return here is from other seeds, so the returns cannot be compared.
            candidates=with_candidate(state.candidates, candidate, plan.options.steps, by_return=False),
            progress=after,
        )
        line = timing_metrics(plan, before, state, update_seconds=0.0)
        if plan.network.guard:
            line["guard_share"] = float(episodes.interventions.sum() / max(episodes.lengths.sum(), 1))
        return state, line | metrics.learning_metrics(report, totals, after.recent, estimates, plan.limits)


def _on_device(number: Any) -> jax.Array:
    return jax.device_put(np.float32(number))
